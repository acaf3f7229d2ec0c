"""An expert's bias and the gate, on a warpgroup's finished sums, in the sm90 and sm80 kernels."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gemm.fusion import Fusion
from pallas_kernels.gemm.gating import gated_unit
from pallas_kernels.gemm.place import Place
from pallas_kernels.gemm.products import Sums
from pallas_kernels.layout.tiles import TILE_N


def load_bias(place: Place, bias_gmem: Any) -> list[jax.Array]:
    """The bias of each of the warpgroup's tiles, if there is one. The block must have one job.

    Call this before the products, which then hide the wait. Past N, it reads the last tile's.
    """
    if bias_gmem is None:
        return []
    c, p = place.schedule.config, place.schedule.problem
    if c.sources > 1:
        raise ValueError(f"An expert's bias needs a whole K: {c}.")

    def load(i: int) -> jax.Array:
        tile = jnp.minimum(place.weight_tile(0, place.n_worker * c.n_tiles + i), p.n_tiles - 1)
        part_gmem = bias_gmem.at[pl.ds(tile * TILE_N, TILE_N)]
        return plgpu.load(part_gmem, layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)

    return list(map(load, range(c.n_tiles)))


def finish(sums: Sums, biases: list[jax.Array], fusion: Fusion) -> Sums:
    """Adds what `load_bias` gave, and applies any gate, which makes one tile of two."""
    if biases:
        sums = [
            total + lax.broadcast_in_dim(bias.astype(total.dtype), total.shape, [0])
            for total, bias in zip(sums, biases, strict=True)
        ]
    return [gated_unit(fusion.activation, *sums)] if fusion.gated else sums
