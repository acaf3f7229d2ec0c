"""The two ways for one device to take its tokens' choices of experts through a layer's products.

A row is one token's choice of one expert. Many rows are sorted by expert, so that each expert is
read once. A few stay in their order, and each reads its own expert.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jquant.ops import grouped
from jquant.ops.grouped import Plan, Stack
from pallas_kernels import NO_FUSION, Fusion, Implementation, bias_of_each, weighted_sum


class SortedChoices:
    """From ids ``[tokens, chosen]``. Afterwards, `ids` holds the expert of each row."""

    def __init__(self, ids: jax.Array, experts: int, plan: Plan) -> None:
        self._given, self._plan, ids = ids, plan, ids.ravel()
        ids = jnp.where((ids >= 0) & (ids < experts), ids, experts)  # These come after all groups.
        self._ends = jnp.sum(ids <= jnp.arange(experts)[:, None], axis=1, dtype=jnp.int32)
        self.ids, self._order = lax.sort_key_val(ids, jnp.arange(len(ids), dtype=jnp.int32))

    def to_rows(self, x: jax.Array, w: Stack, fusion: Fusion = NO_FUSION) -> jax.Array:
        """Each row's product, from the tokens `x`."""
        rows = x[self._order // self._given.shape[1]]
        return grouped.product(rows, w, self._ends, self._plan, fusion)

    def to_tokens(
        self, rows: jax.Array, w: Stack, bias: jax.Array | None, weights: jax.Array
    ) -> jax.Array:
        """Each token's weighted sum of its rows' products plus `bias`."""
        y, order = grouped.product(rows, w, self._ends, self._plan).astype(jnp.float32), self._order
        if bias is not None:
            y += bias_of_each(bias, self.ids)
        places = jnp.zeros_like(order).at[order].set(jnp.arange(len(order), dtype=jnp.int32))
        return weighted_sum(y[places], weights, self._given, len(self._ends))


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
