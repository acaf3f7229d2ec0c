"""Products with dense weights: in jnp, or for one row in a kernel that saves launches."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from pallas_kernels import target
from pallas_kernels.dense_product import times_dense
from pallas_kernels.dispatch import dispatch, why_unsupported_dtype
from pallas_kernels.gemm.fusion import Fusion

_MOST_INPUTS = 8192  # Eight for each thread of a full block.


def dense_products(x: jax.Array, weights: Sequence[jax.Array], fusion: Fusion) -> list[jax.Array]:
    """``x @ w.T`` with `fusion` around it, for each weight, in jnp."""
    x = fusion.before(x)
    return [fusion.after(times_dense(x, weight.astype(x.dtype))) for weight in weights]


def suits_dense_gemv(x: jax.Array, weights: Sequence[jax.Array], fusion: Fusion) -> bool:
    """Whether `dense_gemv` takes these. On an H200 it is 1.2 to 1.9 times as fast as jnp."""
    n, k = weights[0].shape
    if jax.export.is_symbolic_dim(x.size) or target.interpreting() or why_unsupported_dtype(x):
        return False
    fits = x.size == k and k % 8 == 0 and 0 < k <= _MOST_INPUTS and n > 0
    alike = all((w.shape, w.dtype) == ((n, k), x.dtype) for w in weights)
    return fits and alike and not (fusion.is_empty or fusion.gated)


@jax.jit
def dense_gemv(x: jax.Array, weights: Sequence[jax.Array], fusion: Fusion) -> list[jax.Array]:
    """`dense_products`, in one kernel on a GPU. That does not round the norm's result."""
    return dispatch("matmul", None, dense_products, _on_kernel)(x, weights, fusion)


def _on_kernel(x: jax.Array, weights: Sequence[jax.Array], fusion: Fusion) -> list[jax.Array]:
    from pallas_kernels.gemm.gemv import dense

    ys = dense.gemv(x.ravel(), weights, jax.tree.map(jnp.ravel, fusion))
    return [y.reshape(*x.shape[:-1], -1) for y in ys]
