"""The norm before a product of a few rows, in a kernel that overlaps its neighbours.

XLA's own kernel takes as long, but lets the product start only when it has ended.
"""

from typing import Any

import jax
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gemm.config import FEW_ROWS
from pallas_kernels.gemm.fusion import Fusion
from pallas_kernels.mosaic import overlap, whole_rows
from pallas_kernels.mosaic.helpers import store
from pallas_kernels.mosaic.per_thread import THREADS

_MOST_INPUTS = 8192  # A warpgroup holds a row in registers.


def before(x: jax.Array, fusion: Fusion) -> jax.Array:
    """As `Fusion.before`."""
    m, k = x.shape
    suits = m <= FEW_ROWS and k % THREADS == 0 and k <= _MOST_INPUTS and overlap.is_on()
    if fusion.norm is None or fusion.norm.dtype.itemsize not in (2, 4) or not suits:
        return fusion.before(x)
    return norm_rows(x, fusion.only(["norm"]))


@jax.jit
def norm_rows(x: jax.Array, fusion: Fusion) -> jax.Array:
    def kernel(x_gmem: Any, weight_gmem: Any, y_gmem: Any) -> None:
        overlap.wait()
        overlap.start_next()
        row = lax.axis_index("row")
        values, weight = map(whole_rows.load, (x_gmem.at[row], weight_gmem))
        normed = whole_rows.rms_norm(values, weight, fusion.epsilon, fusion.norm_offset)
        store(y_gmem.at[row], normed.astype(x.dtype))

    y = jax.ShapeDtypeStruct(x.shape, x.dtype)
    launch = plgpu.kernel(
        kernel, out_type=y, grid=(len(x),), grid_names=("row",), kernel_name="norm_rows"
    )
    return launch(x, fusion.norm)
