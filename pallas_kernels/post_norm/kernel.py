"""One block holds the row in registers. It runs on every card since Ampere."""

import math
from typing import Any

import jax
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic import overlap
from pallas_kernels.mosaic.helpers import store
from pallas_kernels.mosaic.per_thread import THREADS
from pallas_kernels.norm import rescale, with_offset
from pallas_kernels.post_norm.reference import PostNorm


@jax.jit
def add_normed(x: jax.Array, y: jax.Array, norm: PostNorm) -> jax.Array:
    """As `reference.add_normed`, for vectors."""
    layout = plgpu.Layout.WG_STRIDED(x.shape, vec_size=math.gcd(x.size // THREADS, 4))
    arrays, tree = jax.tree.flatten((x, y, norm))

    def kernel(*refs: Any) -> None:
        overlap.wait()
        x_gmem, y_gmem, norm = jax.tree.unflatten(tree, refs[:-1])
        stream, y, weight = (
            plgpu.load(gmem, layout=layout, optimized=False).astype("float32")
            for gmem in (x_gmem, y_gmem, norm.weight)
        )
        factor = 1 if norm.factor is None else norm.factor[0].astype("float32")
        inverse_rms = lax.rsqrt((y * y).sum() / x.size + norm.epsilon)
        stream += rescale(y, inverse_rms, with_offset(weight, norm.offset))
        store(refs[-1], (stream * factor).astype(x.dtype))

    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=(1,),
        grid_names=("block",),
        kernel_name="add_normed",
    )(*arrays)
