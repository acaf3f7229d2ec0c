"""How a head's features are cut into slabs, the width of a buffer in shared memory.

The last slab ends where the head does. So with 96 features, 32 of them lie in both slabs:

    features  0 ........ 32 ........ 64 ........ 96
    slab 0    |-----------------------|
    slab 1                |-----------------------|

The queries are zero in the second copy, so the scores count those features once. Their sums over
the values come out twice.
"""

import jax

from pallas_kernels.mosaic.helpers import SLAB


def slab_starts(head_dim: int) -> list[int]:
    return [min(start, head_dim - SLAB) for start in range(0, head_dim, SLAB)]


def slabs(x: jax.Array) -> list[jax.Array]:
    """The features of `x`, cut as they are in shared memory."""
    return [x[..., start : start + SLAB] for start in slab_starts(x.shape[-1])]
