"""The dequant-GEMM on the packed layout."""

import functools

import jax
import jax.numpy as jnp

from pallas_kernels import target
from pallas_kernels.dispatch import Implementation, dispatch
from pallas_kernels.gemm import xla
from pallas_kernels.gemm.choose import hopper_config, portable_config
from pallas_kernels.gemm.config import Problem
from pallas_kernels.gemm.layout import Layout


def dtype_obstacle(x: jax.Array) -> str | None:
    """Why tensor cores cannot take these activations, if they cannot."""
    if x.dtype in (jnp.float16, jnp.bfloat16):
        return None
    return f"the kernel takes float16 or bfloat16 activations, not {x.dtype}"


@functools.partial(jax.jit, static_argnames=("layout", "n", "batch_invariant", "implementation"))
def packed_gemm(
    x: jax.Array,
    tiles: jax.Array,
    layout: Layout,
    n: int,
    *,
    batch_invariant: bool = False,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Computes ``x @ w.T`` for a packed weight ``w`` of shape ``[n, K]``.

    Args:
        x: Activations ``[M, K]``.
        tiles: The weight, from `layout.pack`.
        layout: What the tiles hold.
        n: The number of outputs.
        batch_invariant: Give a row the same bits at every M and position.
        implementation: None, ``"xla"`` or ``"mosaic_gpu"``.

    Returns:
        ``[M, n]`` in the dtype of ``x``, summed in float32.
    """
    if x.ndim != 2 or tiles.shape != layout.shape(n, x.shape[1]) or tiles.dtype != jnp.uint32:
        raise ValueError(
            f"x {list(x.shape)} and tiles {tiles.dtype}{list(tiles.shape)} do not fit "
            f"{n} outputs in {layout}."
        )
    if len(x) == 0:
        return jnp.zeros((0, n), x.dtype)

    def on_xla(x: jax.Array, tiles: jax.Array) -> jax.Array:
        return xla.gemm(x, tiles, layout, batch_invariant)

    def on_kernel(x: jax.Array, tiles: jax.Array) -> jax.Array:
        from pallas_kernels.gemm import hopper, portable

        problem = Problem(len(x), x.shape[1], n, x.dtype, layout)
        on_hopper = target.compute_capability() == target.HOPPER
        kernel, choose = (hopper, hopper_config) if on_hopper else (portable, portable_config)
        return kernel.gemm(
            x, tiles, layout, choose(problem, target.multiprocessors(), batch_invariant)
        )

    y = dispatch(
        "matmul",
        implementation,
        x,
        tiles,
        xla=on_xla,
        kernel=on_kernel,
        capabilities=target.SINCE_AMPERE,
        obstacle=dtype_obstacle(x),
    )
    return y[:, :n]
