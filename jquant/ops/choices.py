"""The two ways for one device to take its tokens' choices of experts through a layer's products.

A row is one token's choice of one expert. Many rows are sorted by expert, so that each expert is
read once. A few stay in their order, and each reads its own expert.
"""

import functools

import jax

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
    weighted_sum,
)


class SortedChoices:
    """From ids ``[tokens, chosen]``. Afterwards, `ids` holds the expert of each row.

    If it `fuses`, it takes quantized stacks only, and has no rules for `grad` and `vmap`.
    """

    def __init__(self, ids: jax.Array, experts: int, plan: Plan, fuses: bool) -> None:
        self._given, self._plan, self._fuses = ids, plan, fuses
        sort = functools.partial(sort_choices, experts=experts, may_take_kernel=fuses)
        self._sizes, self._tokens, self._places = call_unvarying(sort, ids)
        self.ids = expert_of_each(ids.size, self._sizes)

    def to_rows(self, x: jax.Array, w: Stack, fusion: Fusion = NO_FUSION) -> jax.Array:
        """Each row's product, from the tokens `x`."""
        return self._product(x, w, fusion, self._tokens)

    def to_tokens(
        self, rows: jax.Array, w: Stack, bias: jax.Array | None, weights: jax.Array
    ) -> jax.Array:
        """Each token's weighted sum of its rows' products plus `bias`."""
        y = self._product(rows, w, Fusion(bias=bias), None)
        return weighted_sum(y[self._places], weights, self._given, len(self._sizes))

    def _product(
        self, x: jax.Array, w: Stack, fusion: Fusion, sources: jax.Array | None
    ) -> jax.Array:
        if self._fuses:
            return grouped.fused_product(x, w, self._sizes, self._plan, fusion, sources)
        y = grouped.product(x if sources is None else x[sources], w, self._sizes, self._plan)
        return y if fusion.bias is None else y + bias_of_each(fusion.bias, self.ids)


class UnsortedChoices:
    """As `SortedChoices`, for quantized stacks. It has no rules for `grad` and `vmap`."""

    def __init__(self, ids: jax.Array, implementation: Implementation | None) -> None:
        self._given, self._implementation, self.ids = ids, implementation, ids.ravel()

    def to_rows(self, x: jax.Array, w: Stack, fusion: Fusion = NO_FUSION) -> jax.Array:
        return grouped.indexed_product(x, w, self._given, self._implementation, fusion)

    def to_tokens(
        self, rows: jax.Array, w: Stack, bias: jax.Array | None, weights: jax.Array
    ) -> jax.Array:
        fusion = Fusion(bias=bias)
        return grouped.indexed_product(rows, w, self._given, self._implementation, fusion, weights)
