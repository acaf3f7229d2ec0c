"""The grouped GEMM on a stack of weights, packed or dense."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import target
from pallas_kernels.dispatch import Implementation, dispatch, why_unsupported_dtype
from pallas_kernels.gemm.config import Problem
from pallas_kernels.gemm.fusion import NO_FUSION, Fusion
from pallas_kernels.grouped_gemm import xla
from pallas_kernels.grouped_gemm.heuristics import choose, suits_gemv
from pallas_kernels.grouped_gemm.row_tiles import expert_of_each
from pallas_kernels.layout.tiles import TILE_N, Layout

Product = Callable[..., jax.Array]
_MOST_TERMS = 16  # The kernel for weighted sums holds a token's terms in registers.


@functools.partial(
    jax.jit, static_argnames=("layout", "rows_per_group", "batch_invariant", "implementation")
)
def ragged_gemm(
    x: jax.Array,
    stack: jax.Array,
    sizes: jax.Array,
    layout: Layout | None,
    fusion: Fusion = NO_FUSION,
    sources: jax.Array | None = None,
    *,
    rows_per_group: int,
    batch_invariant: bool = False,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Computes ``x[rows of group e] @ stack[e].T`` for each group of consecutive rows.

    Args:
        x: Activations ``[M, K]``, with M at least 1.
        stack: The tiles of each expert, from `pack`; or dense weights ``[experts, N, K]``.
        sizes: int32 ``[experts]``: the rows in each group. They count as for `group_ends`.
        layout: What the tiles hold; None for dense weights.
        fusion: As for `indexed_gemm`. It excludes `batch_invariant`.
        sources: int32 ``[M]``, all in range. With them, the rows are ``x[sources]``.
        rows_per_group: The size to plan for. Any sizes give the right result. With the same plan
            and M, a row has the same bits whatever the other rows and the sizes are.
        batch_invariant: Give a row the same bits at every M too.
        implementation: None, ``"xla"`` or ``"mosaic_gpu"``.

    Returns:
        ``[M, N]`` with the padding of N, or half as wide if gated, in the dtype of ``x``, summed in
        float32. Rows past the last group are 0.
    """
    _check_fusion(fusion, stack, layout)
    if batch_invariant and not fusion.is_empty:
        raise ValueError("Fused ops are not batch-invariant: do them around the product.")
    m, arrays = len(x if sources is None else sources), (x, stack, sizes, fusion, sources)

    def on_xla(x: Any, stack: Any, sizes: Any, fusion: Fusion, sources: Any) -> jax.Array:
        height = 1 if batch_invariant else xla.tile_height(m, rows_per_group, layout)
        rows = x if sources is None else x[sources]
        y = xla.grouped_gemm(rows, stack, sizes, layout, height, batch_invariant)
        return y if fusion.is_empty else xla.epilogue(y, expert_of_each(m, sizes), fusion)

    if layout is None:
        return on_xla(*arrays)

    def on_kernel(x: Any, stack: Any, sizes: Any, fusion: Fusion, sources: Any) -> jax.Array:
        from pallas_kernels.grouped_gemm import kernel

        is_plain = sources is None and not (batch_invariant or target.interpreting())
        if is_plain and suits_gemv(m, len(stack), stack.shape[2], layout):
            return kernel.ragged_gemv(x, stack, sizes, layout, fusion)
        problem = fusion.applied_to(
            Problem(m, x.shape[1], stack.shape[1] * TILE_N, x.dtype, layout)
        )
        config = choose(problem, len(stack), rows_per_group, batch_invariant)
        return kernel.grouped_gemm(x, stack, sizes, layout, config, fusion, sources)

    return _dispatch(x, implementation, on_xla, on_kernel)(*arrays)


@functools.partial(jax.jit, static_argnames=("layout", "implementation"))
def indexed_gemm(
    x: jax.Array,
    stack: jax.Array,
    ids: jax.Array,
    layout: Layout,
    fusion: Fusion = NO_FUSION,
    weights: jax.Array | None = None,
    *,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Multiplies by ``stack[id].T`` for each of a few ids, in any order: see `suits_gemv`.

    Args:
        x: Activations, with a row for each token or for each id.
        stack: The tiles of each expert, from `pack`.
        ids: int32 ``[tokens, chosen]``. One that is out of range gives a row of 0.
        layout: What the tiles hold.
        fusion: Perhaps a bias ``[experts, N]`` with the padding of N, and perhaps a gate, which
            needs an even number of tiles along N.
        weights: Shaped as `ids`. With them, each token's rows are weighted and added in order.
        implementation: None, ``"xla"`` or ``"mosaic_gpu"``.

    Returns:
        A row for each id, or with `weights` for each token, as wide as from `ragged_gemm`.
    """
    _check_fusion(fusion, stack, layout)
    fits = stack.shape[1:] == layout.shape(stack.shape[1] * TILE_N, x.shape[1])
    if not fits or len(x) not in (len(ids), ids.size) or ids.dtype != jnp.int32:
        raise ValueError(
            f"x {list(x.shape)}, the stack {list(stack.shape)} and the ids "
            f"{ids.dtype}{list(ids.shape)} do not fit each other in {layout}."
        )
    if weights is not None and (weights.shape != ids.shape or fusion.gated):
        raise ValueError("A weighted sum takes a weight for each id, and no gate.")

    def on_kernel(*arrays: Any) -> jax.Array:
        from pallas_kernels.grouped_gemm import kernel

        return functools.partial(kernel.indexed_gemm, layout=layout)(*arrays)

    on_xla = functools.partial(xla.indexed_gemm, layout=layout)
    return _dispatch(x, implementation, on_xla, on_kernel)(x, stack, ids, fusion, weights)


@functools.partial(jax.jit, static_argnums=(1, 2))
def sort_choices(ids: jax.Array, experts: int, may_take_kernel: bool) -> xla.Sorted:
    """`xla.sort_choices`. The kernel has no rule for `vmap`, and orders a group's rows anyhow."""

    def on_kernel(ids: jax.Array) -> xla.Sorted:
        from pallas_kernels.grouped_gemm import sort

        return sort.sort_choices(ids, experts)

    on_xla = functools.partial(xla.sort_choices, experts=experts)
    worthwhile = may_take_kernel and not target.interpreting()
    return dispatch("ragged_dot or moe", None, on_xla, on_kernel, worthwhile=worthwhile)(ids)


@functools.partial(jax.jit, static_argnames=("experts", "dtype"))
def sum_choices(
    y: jax.Array,
    places: jax.Array,
    weights: jax.Array,
    ids: jax.Array,
    experts: int,
    dtype: np.dtype,
) -> jax.Array:
    """`xla.weighted_sum` of ``y[places]``. It has no rules for `grad` and `vmap`.

    `y` is a 16-bit result of `ragged_gemm` with its padding, and `dtype` is y's or float32.
    """

    def on_xla(y: jax.Array, places: jax.Array, weights: jax.Array, ids: jax.Array) -> jax.Array:
        return xla.weighted_sum(y[places], weights, ids, experts).astype(dtype)

    def on_kernel(*arrays: Any) -> jax.Array:
        from pallas_kernels.grouped_gemm import token_sums

        return token_sums.sum_choices(*arrays, experts=experts, dtype=dtype)

    worthwhile = ids.shape[1] <= _MOST_TERMS and not target.interpreting()
    add = dispatch("ragged_dot or moe", None, on_xla, on_kernel, worthwhile=worthwhile)
    return add(y, places, weights, ids)


def takes_grouped_kernel(x: jax.Array, implementation: Implementation | None) -> bool:
    """Whether the products above would give `x` to a kernel on a GPU."""
    return implementation != "xla" and why_unsupported_dtype(x) is None


def _dispatch(
    x: jax.Array, implementation: Implementation | None, on_xla: Product, on_kernel: Product
) -> Product:
    unsupported = why_unsupported_dtype(x)
    return dispatch("ragged_dot or moe", implementation, on_xla, on_kernel, unsupported)


def _check_fusion(fusion: Fusion, stack: jax.Array, layout: Layout | None) -> None:
    n = stack.shape[1] * (1 if layout is None else TILE_N)
    if fusion.norm is not None or fusion.residual is not None:
        raise ValueError("A product with a stack fuses no norm and no residual.")
    if fusion.bias is not None and fusion.bias.shape != (len(stack), n):
        raise ValueError(f"The bias must be [{len(stack)}, {n}]; got {list(fusion.bias.shape)}.")
    if fusion.gated and stack.shape[1] % 2:
        raise ValueError(f"A gate needs two halves of whole tiles; got {n} outputs.")
