"""Indices, loops, buffers and compiler settings for kernels at the Pallas level."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target

Index = Any  # A Python integer or a traced int32.
SLAB = 64  # The 16-bit columns in one 128-byte swizzle pattern, and in one wgmma.
# Shared memory in this form is read by tensor cores without bank conflicts.
SWIZZLED = plgpu.TilingTransform((8, SLAB)), plgpu.SwizzleTransform(128)  # type: ignore[abstract]
RefUnion: Any = getattr(pl, "RefUnion", None) or plgpu.RefUnion  # jax 0.12.2 moved it.
# For a kernel whose threads work one by one, and which places any barriers itself.
PER_THREAD = plgpu.CompilerParams(
    lowering_semantics=plgpu.LoweringSemantics.Lane,
    unsafe_no_auto_barriers=True,
    reduction_scratch_bytes=0,
)


def divide(a: Index, b: int) -> tuple[Index, Index]:
    """`divmod` for indices that are never negative, where it needs no sign corrections."""
    if b == 1:
        return a, 0
    if isinstance(a, int):
        return divmod(a, b)
    return lax.div(a, np.int32(b)), lax.rem(a, np.int32(b))


def loop(start: Index, stop: Index, body: Callable[[Index], None]) -> None:
    """A loop with an int32 counter, whether x64 is on or off."""
    pl.loop(jnp.int32(start), jnp.int32(stop))(body)


def store(gmem: Any, value: Any) -> None:
    """Writes to global memory. jax 0.12 refuses ``gmem[...] = value`` for part of a cache line."""
    if hasattr(plgpu, "store") and not target.interpreting():
        plgpu.store(gmem, value, optimized=False)
    else:
        gmem[...] = value


def tma_buffer(shape: tuple[int, ...], dtype: Any) -> Any:
    """Shared memory ``[..., rows, SLAB]`` with two views, which `views` hands out.

    Tensor cores want it tiled by 8 rows, but TMA could then not stop at a row M that is no
    multiple of 8. A single slab has the same bytes with and without the tiling.
    """
    tiled = plgpu.SMEM(shape, dtype, transforms=SWIZZLED)
    if target.interpreting():
        return [tiled]
    return RefUnion(tiled, plgpu.SMEM(shape, dtype, transforms=SWIZZLED[1:]))


def views(buffer: Any) -> tuple[Any, Any]:
    """A `tma_buffer` as tensor cores see it, and as TMA does."""
    return buffer[0], buffer[-1]
