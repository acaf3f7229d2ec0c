"""The two ways for one device to take its tokens' choices of experts through a layer's products.

A row is one token's choice of one expert. Many rows are sorted by expert, so that each expert is
read once. A few stay in their order, and each reads its own expert.
"""

import functools

import jax
import numpy as np

from jquant.ops import grouped
from jquant.ops.grouped import Plan, Stack
from pallas_kernels import (
    NO_FUSION,
    Fusion,
    Implementation,
    bias_of_each,
    call_unvarying,
    expert_of_each,
    sort_choices,
    sum_choices,
    weighted_sum,
)


class SortedChoices:
    """From ids ``[tokens, chosen]``. Afterwards, `ids` holds the expert of each row.

    If it `fuses`, it takes quantized stacks only, and has no rules for `grad` and `vmap`. If not,
    it takes no `fusion`.
    """

    def __init__(self, ids: jax.Array, experts: int, plan: Plan, fuses: bool) -> None:
        self._given, self._plan, self._fuses = ids, plan, fuses
        sort = functools.partial(sort_choices, experts=experts, may_take_kernel=fuses)
        self._sizes, self._tokens, self._places = call_unvarying(sort, ids)
        self.ids = expert_of_each(ids.size, self._sizes)

    def to_rows(self, x: jax.Array, w: Stack, fusion: Fusion = NO_FUSION) -> jax.Array:
        """Each row's product, from the tokens `x`."""
        if not self._fuses:
            return grouped.product(x[self._tokens], w, self._sizes, self._plan)
        y = grouped.fused_product(x, w, self._sizes, self._plan, fusion, self._tokens)
        return y if fusion.gated else grouped.outputs(y, w)

    def to_tokens(
        self, rows: jax.Array, w: Stack, bias: jax.Array | None, weights: jax.Array, dtype: np.dtype
    ) -> jax.Array:
        """Each token's weighted sum of its rows' products plus `bias`, in float32 or `dtype`."""
        if not self._fuses:
            y = grouped.product(rows, w, self._sizes, self._plan)
            y = y if bias is None else y + bias_of_each(bias, self.ids)
            return weighted_sum(y[self._places], weights, self._given, len(self._sizes))
        y = grouped.fused_product(rows, w, self._sizes, self._plan, Fusion(bias=bias), None)
        add = functools.partial(sum_choices, experts=len(self._sizes), dtype=dtype)
        return grouped.outputs(call_unvarying(add, y, self._places, weights, self._given), w)


class UnsortedChoices:
    """As `SortedChoices`, for quantized stacks. It has no rules for `grad` and `vmap`."""

    def __init__(self, ids: jax.Array, implementation: Implementation | None) -> None:
        self._given, self._implementation, self.ids = ids, implementation, ids.ravel()

    def to_rows(self, x: jax.Array, w: Stack, fusion: Fusion = NO_FUSION) -> jax.Array:
        return grouped.indexed_product(x, w, self._given, self._implementation, fusion)

    def to_tokens(
        self, rows: jax.Array, w: Stack, bias: jax.Array | None, weights: jax.Array, _: np.dtype
    ) -> jax.Array:
        """The GEMV rounds its sums to the dtype of the rows."""
        fusion = Fusion(bias=bias)
        return grouped.indexed_product(rows, w, self._given, self._implementation, fusion, weights)
