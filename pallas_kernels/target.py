"""What the kernels are built for: a GPU generation, or the CPU interpreter."""

import contextlib
import dataclasses
import importlib
import os
import re
from collections.abc import Iterator
from typing import Any

import jax

HOPPER = 90
SINCE_AMPERE = (80, 86, 87, 89, HOPPER, 100, 103, 107, 110, 120, 121)
OLDEST_JAX = (0, 11, 2)
# The GPU tests have passed on a card under these. The cuda extra allows no other.
TESTED_JAX = ("0.11.2", "0.12.1", "0.12.2")
TARGET_VARIABLE = "JQUANT_GPU_TARGET"
_H100_MULTIPROCESSORS = 132

# User contexts are part of jit's cache key, so a change of any one traces afresh.
_forced_target = jax.make_user_context(None)
_interpreting = jax.make_user_context(False)
_constant_weights = jax.make_user_context(False)


def jax_has_kernels() -> bool:
    """Whether the installed JAX is recent enough to build the kernels."""
    return jax.__version_info__ >= OLDEST_JAX


def load_runtime() -> None:
    """Imports Mosaic, without which a kernel that this process did not trace cannot run."""
    if jax_has_kernels() and local_gpu() is not None:
        importlib.import_module("jax.experimental.pallas.mosaic_gpu")


def local_gpu() -> Any | None:
    """The first NVIDIA GPU of this process, if JAX uses one."""
    device = jax.local_devices()[0]
    capability = str(getattr(device, "compute_capability", ""))  # AMD's read like "gfx942".
    return device if re.fullmatch(r"\d+\.\d", capability) else None


def has_gpu() -> bool:
    return local_gpu() is not None


def compute_capability() -> int:
    """The generation to build for, such as 90: as forced, else the local GPU's, else an H100's."""
    if forced := _forced_target.value or os.environ.get(TARGET_VARIABLE):
        return _parse(forced)
    gpu = local_gpu()
    return HOPPER if gpu is None else int(gpu.compute_capability.replace(".", ""))


def multiprocessors() -> int:
    """The number of streaming multiprocessors to plan for."""
    gpu = local_gpu()
    return _H100_MULTIPROCESSORS if gpu is None else int(gpu.core_count)


@contextlib.contextmanager
def gpu_target(name: str) -> Iterator[None]:
    """Chooses kernels as for a card of generation `name`, such as ``"sm_80"``.

    The environment variable ``JQUANT_GPU_TARGET`` does the same for a whole process.
    """
    _parse(name)
    with _forced_target(name):
        yield


def instruction_set() -> contextlib.AbstractContextManager[Any]:
    """Kernels traced in this context use only instructions that the target has.

    Mosaic builds for the local GPU, and for an H100 if there is none. In that case it is told of
    the target through the abstract mesh, the one other place where it looks.
    """
    capability = compute_capability()
    if local_gpu() is not None or capability == HOPPER or interpreting():
        return contextlib.nullcontext()
    card = _AbstractCard(f"sm_{capability}", None, "gpu", f"{capability / 10:.1f}")
    mesh = jax.sharding.get_abstract_mesh()
    return jax.sharding.use_abstract_mesh(mesh.update(abstract_device=card))


@dataclasses.dataclass(frozen=True)
class _AbstractCard(jax.sharding.AbstractDevice):
    compute_capability: str


@contextlib.contextmanager
def interpret() -> Iterator[None]:
    """Runs calls with ``implementation="mosaic_gpu"`` on the CPU, looking for races. Slow."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    params = plgpu.InterpretGPUParams(detect_races=True)
    with _interpreting(True), plgpu.force_gpu_interpret_mode(params):
        yield


def interpreting() -> bool:
    """True inside `interpret`, where code below Pallas is replaced by its fallback in jnp."""
    return bool(_interpreting.value)


def constant_weights(promised: bool = True) -> contextlib.AbstractContextManager[Any]:
    """Lets the kernels of a decoding step start on their reads while the one before still runs.

    It promises that XLA neither computes nor copies packed weights, norms' weights or adapters'
    matrices in the program being traced: they are its arguments.
    """
    return _constant_weights(promised)


def has_constant_weights() -> bool:
    return bool(_constant_weights.value)


def _parse(name: str) -> int:
    match = re.fullmatch(r"sm_(\d{2,3})a?", name)
    if match is None:
        raise ValueError(f"A GPU target ({TARGET_VARIABLE}) looks like 'sm_90'; got {name!r}.")
    return int(match[1])
