"""A row that one warpgroup holds in registers, in float32."""

import math
from typing import Any

import jax
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic.per_thread import THREADS
from pallas_kernels.norm import rescale, with_offset


def load(gmem: Any) -> jax.Array:
    layout = plgpu.Layout.WG_STRIDED(gmem.shape, vec_size=math.gcd(gmem.size // THREADS, 4))
    return plgpu.load(gmem, layout=layout, optimized=False).astype("float32")


def rms_norm(row: jax.Array, weight: jax.Array, epsilon: float, offset: float) -> jax.Array:
    inverse_rms = lax.rsqrt((row * row).sum() / row.size + epsilon)
    return rescale(row, inverse_rms, with_offset(weight, offset))
