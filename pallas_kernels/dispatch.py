"""Chooses between an operation's kernel and its jnp path, and says why if the kernel cannot run."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NoReturn, TypeVar, get_args

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from pallas_kernels import notices, target
from pallas_kernels.shard_mapping import on_current_mesh

Implementation = Literal["xla", "mosaic_gpu"]
Result = TypeVar("Result")


class KernelUnavailableError(ValueError):
    """``implementation="mosaic_gpu"`` was asked for, and the kernel cannot run."""


def dispatch(
    operation: str,
    implementation: Implementation | None,
    xla: Callable[..., Result],
    kernel: Callable[..., Result],
    unsupported: str | None = None,
    worthwhile: bool = True,
) -> Callable[..., Result]:
    """A function of arrays that runs `xla` or `kernel`; the platform is settled at lowering.

    Args:
        operation: Its public name, for messages.
        implementation: The caller's choice; None takes the fastest that suits the device.
        xla: The jnp path.
        kernel: The Mosaic GPU path. It imports its modules when called: they need a recent JAX.
        unsupported: Why the kernel cannot take these arguments, if it cannot.
        worthwhile: False where the kernel works but the jnp path is as fast.
    """
    check_implementation(implementation)
    if implementation == "xla" or (implementation is None and not worthwhile):
        return xla

    def on_kernel(*args: Any) -> Result:
        with target.instruction_set():
            results = kernel(*on_current_mesh(args))
        return on_current_mesh(results)

    unavailable = _why_unavailable()
    if implementation is None:
        if unavailable is None and unsupported is None:
            if target.local_gpu() is not None:
                notices.warn_of_untested_jax()
            return functools.partial(lax.platform_dependent, cuda=on_kernel, default=xla)
        # If jax is too old, no kernel can run, and one warning for all of them is enough.
        subject = operation if target.jax_has_kernels() else "jquant"
        notices.warn_of_slow_path(subject, str(unavailable or unsupported))
        return xla

    refusal = f"{operation} cannot use implementation='mosaic_gpu'"
    if reason := unsupported or unavailable:
        raise KernelUnavailableError(f"{refusal}: {reason}.")
    if target.interpreting():
        return kernel
    notices.warn_of_untested_jax()

    def refuse(*args: Any) -> Result:
        message = f"{refusal}: the kernel needs an NVIDIA GPU, and this call does not run on one."
        return jax.tree.map(lambda result: _refuse_p.bind(result, message=message), xla(*args))

    return functools.partial(lax.platform_dependent, cuda=on_kernel, default=refuse)


def with_derivative_of(
    plain: Callable[..., Result], fast: Callable[..., Result]
) -> Callable[..., Result]:
    """`fast`; but under a derivative `plain`, which computes the same. A kernel has none."""
    differentiable = jax.custom_jvp(lambda *arrays: fast(*arrays))
    differentiable.defjvp(functools.partial(jax.jvp, plain))
    return differentiable


def check_implementation(name: Any) -> Implementation | None:
    if name is not None and name not in get_args(Implementation):
        raise ValueError(f"implementation must be None, 'xla' or 'mosaic_gpu'; got {name!r}.")
    return name


def why_unsupported_dtype(x: jax.Array) -> str | None:
    """Why tensor cores cannot take these activations, if they cannot."""
    if x.dtype in (jnp.float16, jnp.bfloat16):
        return None
    return f"the kernel takes float16 or bfloat16 activations, not {x.dtype}"


def _why_unavailable() -> str | None:
    if not target.jax_has_kernels():
        oldest = ".".join(map(str, target.OLDEST_JAX))
        return f"the kernels need jax {oldest} or later (Python 3.12+), not {jax.__version__}"
    capability = target.compute_capability()
    if capability not in target.SINCE_AMPERE:
        return f"there is no kernel for sm_{capability}"
    return None


# An identity that raises when it is lowered. Only then is the platform known: a machine with no
# GPU may still trace and export for CUDA.
_refuse_p = Primitive("refuse_platform")


def _raise(*_: Any, message: str) -> NoReturn:
    raise KernelUnavailableError(message)


_refuse_p.def_impl(_raise)
_refuse_p.def_abstract_eval(lambda aval, *, message: aval)
batching.defvectorized(_refuse_p)
# Derivatives are refused too, since a gradient may have no use for the value.
ad.deflinear2(_refuse_p, lambda cotangent, _, **params: [_refuse_p.bind(cotangent, **params)])
mlir.register_lowering(_refuse_p, _raise)
