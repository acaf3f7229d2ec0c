"""The public functions of sampling."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters.partial_eval import DynamicJaxprTracer

from pallas_kernels.dispatch import Implementation, dispatch
from pallas_kernels.sampling import arguments, batching, xla
from pallas_kernels.sampling.settings import Draw, Extra, Logits, Probabilities, Scale, Settings

_KERNEL_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)
_OPTIONAL_FILTERS = ("top_k", "min_p")  # Each is off at 0.


class _Options(NamedTuple):
    """What is static in a call."""

    implementation: Implementation | None
    off: tuple[str, ...]  # The filters that the kernel can leave out.


def sample_logits(
    logits: Any, seed: Any, logprobs: bool, implementation: Implementation | None, **given: Any
) -> Any:
    """Draws a token from each row of ``logits[..., vocab]``; `jquant.sample` documents it."""
    logits = arguments.check_values("logits", logits)
    settings = _check_settings(logits.shape[:-1], arguments.check_seed(seed), **given)
    options = _Options(implementation, _known_to_be_off(logits, settings))
    return _sample_logits(logits, settings, bool(logprobs), options)


def top_p_sampling(
    probs: Any, top_p: Any, seed: Any, *, implementation: Implementation | None = None
) -> tuple[jax.Array, jax.Array]:
    """Draws a token from the nucleus of each row.

    A token is in the nucleus if the strictly more probable tokens hold less than `top_p` of the
    row's sum. So ties at the cut are all kept, and the most probable token always is.

    Args:
        probs: ``[batch, vocab]``, floating point. Rows need not sum to 1.
        top_p: ``[batch]``, ``[batch, 1]`` or a scalar, from 0 to 1.
        seed: ``[batch, 1]``, ``[batch]`` or a scalar; integers or typed JAX keys. All 64 bits of a
            Python or NumPy integer count, with x64 off too.
        implementation: None, ``"xla"`` or ``"mosaic_gpu"``.

    Returns:
        The drawn token's entry in `probs`, and its int32 id, each ``[batch, 1]``. A row with a NaN,
        or with nothing above 0, gives NaN and -1.
    """
    probs = arguments.check_values("probs", probs)
    if probs.ndim != 2:
        raise ValueError(f"probs must be [batch, vocab]; got {list(probs.shape)}.")
    seed, top_p = arguments.check_seed(seed), arguments.check_setting("top_p", top_p)
    seed, top_p = (x[:, 0] if x.shape[1:] == (1,) else x for x in (seed, top_p))
    settings = _check_settings(
        probs.shape[:1], seed, step=0, temperature=1, top_k=0, top_p=top_p, min_p=0
    )
    return _sample_probabilities(probs, settings, _Options(implementation, _OPTIONAL_FILTERS))


def _known_to_be_off(logits: Any, settings: Settings) -> tuple[str, ...]:
    """Only inside a caller's `jax.jit`, where a new constant compiles a new program anyway."""
    if not isinstance(logits, DynamicJaxprTracer):
        return ()
    values = {name: getattr(settings, name) for name in _OPTIONAL_FILTERS}
    return tuple(
        name for name, v in values.items() if isinstance(v, np.ndarray | np.generic) and not v.any()
    )


def _check_settings(batch: tuple[int, ...], seed: arguments.AnyArray, **given: Any) -> Settings:
    checked = {name: arguments.check_setting(name, value) for name, value in given.items()}
    for name, value in {**checked, "seed": seed}.items():
        arguments.check_per_row(name, value.shape, batch)
    return Settings(**checked, stream=None, seed=arguments.seed_setting(seed))


@functools.partial(jax.jit, static_argnums=(2, 3))
def _sample_logits(
    logits: jax.Array,
    settings: Settings,
    with_logprobs: bool,
    options: _Options,
) -> Any:
    settings = _complete(settings, logits.shape[:-1])
    if with_logprobs:
        return _with_logprobs(logits, settings, options)
    return _draw("sample", logits, settings, Logits, None, options).token


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _with_logprobs(
    logits: jax.Array, settings: Settings, options: _Options
) -> tuple[jax.Array, Any]:
    draw = _draw("sample", logits, settings, Logits, "logprob", options)
    return draw.token, draw.logprob


@_with_logprobs.defjvp
def _differentiate_logprobs(options: _Options, primals: Any, tangents: Any) -> Any:
    """A value needs only the kept set's mass, but a derivative needs the set itself."""
    draw = _draw("sample", primals[0], primals[1], Logits, "cut", options)
    return jax.jvp(lambda x, own: (draw.token, xla.logprobs(x, own, draw)), primals, tangents)


@functools.partial(jax.jit, static_argnums=2)
def _sample_probabilities(
    probs: jax.Array, settings: Settings, options: _Options
) -> tuple[jax.Array, jax.Array]:
    settings = _complete(settings, probs.shape[:-1])
    token = _draw("top_p_sampling", probs, settings, Probabilities, None, options).token
    ids = token[:, None]
    return jnp.where(ids < 0, jnp.nan, jnp.take_along_axis(probs, jnp.maximum(ids, 0), 1)), ids


def _complete(settings: Settings, batch: tuple[int, ...]) -> Settings:
    """Gives the settings their dtypes, and a stream of its own to each row that shares a seed."""
    top_k = settings.top_k
    if top_k.dtype != jnp.int32:
        top_k = jnp.clip(top_k, 0, min(jnp.iinfo(top_k.dtype).max, 2**31 - 1)).astype(jnp.int32)
    step = settings.step
    return Settings(
        temperature=settings.temperature.astype(jnp.float32),
        top_k=top_k,
        top_p=settings.top_p.astype(jnp.float32),
        min_p=settings.min_p.astype(jnp.float32),
        step=step if step.dtype == jnp.int32 else step.astype(jnp.uint32),
        stream=jnp.asarray(_streams(settings.seed.shape[:-1], batch)),
        seed=settings.seed,
    )


def _streams(seeds: tuple[int, ...], batch: tuple[int, ...]) -> arguments.AnyArray:
    """Numbers the rows along the axes over which the seeds are broadcast."""
    seeds = (1,) * (len(batch) - len(seeds)) + seeds
    shape = [rows if size == 1 else 1 for size, rows in zip(seeds, batch, strict=True)]
    count = math.prod(shape)
    if jax.export.is_symbolic_dim(count):
        return jnp.arange(count, dtype=jnp.int32).reshape(shape)
    if count == 1:
        return np.zeros((), np.int32)
    # XLA would turn a constant vector 0, 1, 2, ... into an iota, which takes a launch of its own.
    return lax.optimization_barrier(np.arange(count, dtype=np.int32)[None]).reshape(shape)


def _draw(
    operation: str,
    values: jax.Array,
    settings: Settings,
    scale: type[Scale],
    extra: Extra,
    options: _Options,
) -> Draw:
    def on_kernel(values: jax.Array, settings: Settings) -> Draw:
        from pallas_kernels.sampling import kernel

        return kernel.sample_rows(values, settings, scale=scale, extra=extra, off=options.off)

    def sample_rows(values: jax.Array, settings: Settings) -> Draw:
        rows = values.shape[0]
        if rows == 0:
            nothing = jnp.zeros(0, jnp.int32)
            return Draw(nothing, nothing, nothing.astype(jnp.float32))
        on_xla = functools.partial(xla.sample_rows, scale=scale, extra=extra)
        reason = "the batch size is symbolic" if jax.export.is_symbolic_dim(rows) else None
        return dispatch(operation, options.implementation, on_xla, on_kernel, reason)(
            values, settings
        )

    values = values if values.dtype in _KERNEL_DTYPES else values.astype(jnp.float32)
    return batching.over_batch(sample_rows, values, settings)
