"""The dequant-GEMM on the packed layout."""

import functools

import jax
import jax.numpy as jnp

from pallas_kernels import target
from pallas_kernels.dispatch import Implementation, dispatch, why_unsupported_dtype
from pallas_kernels.gemm import xla
from pallas_kernels.gemm.activations import Activations, rounded, rounds
from pallas_kernels.gemm.config import Problem
from pallas_kernels.gemm.fusion import NO_FUSION, Fusion
from pallas_kernels.gemm.heuristics import select
from pallas_kernels.layout.tiles import Layout

_LONGEST_REORDERED_ROW = 32768  # It must fit any card's shared memory.


@functools.partial(
    jax.jit, static_argnames=("layout", "n", "batch_invariant", "activations", "implementation")
)
def packed_gemm(
    x: jax.Array,
    tiles: jax.Array,
    layout: Layout,
    n: int,
    fusion: Fusion = NO_FUSION,
    *,
    batch_invariant: bool = False,
    activations: Activations = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Computes ``x @ w.T`` for a packed weight ``w`` of shape ``[n, K]``.

    Args:
        x: Activations ``[M, K]``.
        tiles: The weight, from `pack`.
        layout: What the tiles hold.
        n: The number of outputs.
        fusion: Ops before and after the product. Which of them the kernel does depends on M.
        batch_invariant: Give a row the same bits at every M and position. It excludes `fusion`.
        activations: ``"fp8"`` rounds x where `activations.rounds` says so, but not for a kernel
            on a card other than Hopper, and not with `batch_invariant`.
        implementation: None, ``"xla"`` or ``"mosaic_gpu"``.

    Returns:
        ``[M, n]``, or half as wide if gated, in the dtype of ``x``, summed in float32.
    """
    if x.ndim != 2 or tiles.shape != layout.shape(n, x.shape[1]) or tiles.dtype != jnp.uint32:
        raise ValueError(
            f"x {list(x.shape)} and tiles {tiles.dtype}{list(tiles.shape)} do not fit "
            f"{n} outputs in {layout}."
        )
    if batch_invariant and not fusion.is_empty:
        raise ValueError("Fused ops are not batch-invariant: do them around the product.")
    if len(x) == 0:
        return fusion.after(jnp.zeros((0, n), x.dtype))
    fp8 = activations is not None and not batch_invariant and rounds(len(x), x.shape[1], layout)

    def on_xla(x: jax.Array, tiles: jax.Array, fusion: Fusion) -> jax.Array:
        rows = rounded(fusion.before(x)) if fp8 else fusion.before(x)
        return fusion.after(xla.gemm(rows, tiles, layout, batch_invariant)[:, :n].astype(x.dtype))

    def on_kernel(x: jax.Array, tiles: jax.Array, fusion: Fusion) -> jax.Array:
        from pallas_kernels.gemm.gemv import kernel as gemv
        from pallas_kernels.gemm.gemv import ordered, resident
        from pallas_kernels.gemm.sm80 import kernel as sm80
        from pallas_kernels.gemm.sm90 import kernel as sm90
        from pallas_kernels.gemm.sm90 import norm_rows

        problem = Problem(len(x), x.shape[1], n, x.dtype, layout)
        kernel, config, inside, outside = select(problem, fusion, batch_invariant, fp8)
        operands = norm_rows.before(x, outside), tiles, layout, config
        if kernel in ("sm80", "ordered"):
            unfused = sm80.gemm if kernel == "sm80" else ordered.gemm
            return outside.after(unfused(*operands)[:, :n])
        gemm = {"gemv": gemv.gemm, "resident": resident.gemm, "sm90": sm90.gemm}[kernel]
        return outside.after(gemm(*operands, inside)[:, :n])

    unsupported = why_unsupported_dtype(x)
    return dispatch("matmul", implementation, on_xla, on_kernel, unsupported)(x, tiles, fusion)


def reorder_inputs(
    x: jax.Array, order: jax.Array, implementation: Implementation | None
) -> jax.Array:
    """``x[:, order]`` for a product, with 0 for an index past the end.

    Here ``"mosaic_gpu"`` allows the kernel but does not demand it: `jnp.take` gives the same bits.
    """

    def on_kernel(x: jax.Array, order: jax.Array) -> jax.Array:
        from pallas_kernels.gemm import reorder

        return reorder.reorder(x, order)

    k = x.shape[1]
    fits = k % 8 == len(order) % 8 == 0 and k <= _LONGEST_REORDERED_ROW
    worthwhile = fits and why_unsupported_dtype(x) is None and not target.interpreting()
    choice = implementation if implementation == "xla" else None
    on_xla = functools.partial(jnp.take, axis=1, mode="fill", fill_value=0)
    return dispatch("matmul", choice, on_xla, on_kernel, worthwhile=worthwhile)(x, order)
