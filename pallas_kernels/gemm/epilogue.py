"""An expert's bias and the gate, on a warpgroup's finished sums, in the sm90 and sm80 kernels."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gemm import register_gate
from pallas_kernels.gemm.fusion import Fusion
from pallas_kernels.gemm.place import Place
from pallas_kernels.gemm.products import Sums
from pallas_kernels.layout.tiles import TILE_N
from pallas_kernels.mosaic.helpers import Index


def load_bias(place: Place, job: Index, bias_gmem: Any) -> list[jax.Array]:
    """The bias of each of the warpgroup's tiles, in a job, if there is one.

    Call this before the products, which then hide the wait. Past N, it reads the last tile's.
    """
    if bias_gmem is None:
        return []
    c, p = place.schedule.config, place.schedule.problem

    def load(i: int) -> jax.Array:
        tile = jnp.minimum(place.weight_tile(job, place.n_worker * c.n_tiles + i), p.n_tiles - 1)
        part_gmem = place.own_weight(job, bias_gmem).at[pl.ds(tile * TILE_N, TILE_N)]
        bias = plgpu.load(part_gmem, layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)
        if c.sources == 1:
            return bias
        is_first = (place.rank == 0) & (place.k_worker == 0)  # One partial sum gets the bias.
        return bias.astype(jnp.float32) * jnp.where(is_first, jnp.float32(1), jnp.float32(0))

    return list(map(load, range(c.n_tiles)))


def finish(sums: Sums, biases: list[jax.Array], fusion: Fusion) -> Sums:
    """Adds what `load_bias` gave, and applies any gate, which makes one tile of two."""
    if biases:
        sums = [
            total + lax.broadcast_in_dim(bias.astype(total.dtype), total.shape, [0])
            for total, bias in zip(sums, biases, strict=True)
        ]
    # With FP8, a warpgroup has one tile, and its store applies the gate.
    return [register_gate.of_sums(fusion.activation, *sums)] if fusion.gated and sums[1:] else sums
