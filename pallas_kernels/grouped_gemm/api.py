"""The grouped GEMM on a stack of weights, packed or dense."""

import functools

import jax

from pallas_kernels.dispatch import Implementation, dispatch, why_unsupported_dtype
from pallas_kernels.gemm.config import Problem
from pallas_kernels.grouped_gemm import xla
from pallas_kernels.grouped_gemm.heuristics import choose
from pallas_kernels.layout.tiles import TILE_N, Layout

# Set this once the kernel's `gpu` tests have passed on a card. Until then it runs only by name.
KERNEL_IS_DEFAULT = False
_NOT_DEFAULT = "its kernel is untested on a card, and runs only with implementation='mosaic_gpu'"


@functools.partial(
    jax.jit, static_argnames=("layout", "rows_per_group", "batch_invariant", "implementation")
)
def ragged_gemm(
    x: jax.Array,
    stack: jax.Array,
    ends: jax.Array,
    layout: Layout | None,
    *,
    rows_per_group: int,
    batch_invariant: bool = False,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Computes ``x[rows of group e] @ stack[e].T`` for each group of consecutive rows.

    Args:
        x: Activations ``[M, K]``, with M at least 1.
        stack: The tiles of each expert, from `pack`; or dense weights ``[experts, N, K]``.
        ends: The row at which each group ends, from `group_ends`.
        layout: What the tiles hold; None for dense weights.
        rows_per_group: The size to plan for. Any sizes give the right result. With the same plan
            and M, a row has the same bits whatever the other rows and the sizes are.
        batch_invariant: Give a row the same bits at every M too.
        implementation: None, ``"xla"`` or ``"mosaic_gpu"``.

    Returns:
        ``[M, N]`` with the padding of N, in the dtype of ``x``, summed in float32. Rows past the
        last group are 0.
    """
    height = 1 if batch_invariant else xla.tile_height(len(x), rows_per_group, layout)
    on_xla = functools.partial(
        xla.grouped_gemm, layout=layout, height=height, batch_invariant=batch_invariant
    )
    if layout is None:
        return on_xla(x, stack, ends)

    def on_kernel(x: jax.Array, stack: jax.Array, ends: jax.Array) -> jax.Array:
        from pallas_kernels.grouped_gemm import kernel

        problem = Problem(len(x), x.shape[1], stack.shape[1] * TILE_N, x.dtype, layout)
        config = choose(problem, len(stack), rows_per_group, batch_invariant)
        return kernel.grouped_gemm(x, stack, ends, layout, config)

    unsupported = why_unsupported_dtype(x)
    if implementation is None and not KERNEL_IS_DEFAULT:
        unsupported = unsupported or _NOT_DEFAULT
    run = dispatch("ragged_dot or moe", implementation, on_xla, on_kernel, unsupported)
    return run(x, stack, ends)
