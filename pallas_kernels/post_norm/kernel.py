"""One block holds the row in registers. It runs on every card since Ampere."""

from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic import overlap, whole_rows
from pallas_kernels.mosaic.helpers import store
from pallas_kernels.post_norm.reference import PostNorm


@jax.jit
def add_normed(x: jax.Array, y: jax.Array, norm: PostNorm) -> jax.Array:
    """As `reference.add_normed`, for vectors."""
    arrays, tree = jax.tree.flatten((x, y, norm))

    def kernel(*refs: Any) -> None:
        overlap.wait()
        x_gmem, y_gmem, norm = jax.tree.unflatten(tree, refs[:-1])
        stream, y, weight = map(whole_rows.load, (x_gmem, y_gmem, norm.weight))
        factor = 1 if norm.factor is None else norm.factor[0].astype("float32")
        stream += whole_rows.rms_norm(y, weight, norm.epsilon, norm.offset)
        store(refs[-1], (stream * factor).astype(x.dtype))

    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=(1,),
        grid_names=("block",),
        kernel_name="add_normed",
    )(*arrays)
