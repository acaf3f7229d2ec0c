"""Grouped-query attention, as a `Sublayer`."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jquant.layers.cache import LayerCache, NoCache, Scores
from jquant.layers.contiguous_cache import ContiguousCache
from jquant.layers.linear import Compute, Linear
from jquant.layers.module import Block, Module
from jquant.layers.norm import Norm
from jquant.layers.rope import Frequencies, Positions, Rope
from jquant.layers.window_cache import WindowCache
from jquant.packed.weight import INPUTS
from pallas_kernels import HeadNorms


@dataclasses.dataclass(frozen=True)
class Attention:
    """One layer's attention.

    Attributes:
        scale: Multiplies the scores.
        window: How many tokens a token sees, itself included; None for all before it.
        qk_norm: Whether each head's queries and keys have a norm like `norm`, before rope.
        value_norm: Whether each head's values have one with no weight.
        keys_as_values: Whether the values come from `k_proj` too.
        sinks: Whether each head has a learned score that joins its softmax and has no value.
        output_gate: Whether `q_proj` gives a gate after each head's query. Its sigmoid multiplies
            the head's output.
        cache_of: The layer whose keys and values it reads, if it has none of its own.
        shares_cache: Whether another layer reads this one's.
    """

    hidden_size: int
    norm: Norm
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope = dataclasses.field(repr=False)
    window: int | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    value_norm: bool = False
    keys_as_values: bool = False
    sinks: bool = False
    output_gate: bool = False
    post_norm: Norm | None = None
    cache_of: int | None = None
    shares_cache: bool = False

    joined: ClassVar[str] = "qkv_proj"
    writer: ClassVar[str] = "o_proj"

    @property
    def frequencies(self) -> Frequencies:
        return self.rope.frequencies

    @property
    def readers(self) -> tuple[str, ...]:
        count = 1 if self.cache_of is not None else 2 if self.keys_as_values else 3
        return ("q_proj", "k_proj", "v_proj")[:count]

    @property
    def _reader_heads(self) -> tuple[int, ...]:
        queries = self.heads * (2 if self.output_gate else 1)
        return (queries, self.kv_heads, self.kv_heads)[: len(self.readers)]

    def modules(self) -> list[Module]:
        hidden, size = self.hidden_size, self.head_dim
        normed = "qk"[: len(self.readers)] if self.qk_norm else ""
        return [
            self.norm.module(hidden),
            *(
                Module(f"self_attn.{name}", (heads * size, hidden), "linear", bias=self.qkv_bias)
                for name, heads in zip(self.readers, self._reader_heads, strict=True)
            ),
            Module(
                "self_attn.o_proj", (hidden, self.heads * size), "linear", INPUTS, self.output_bias
            ),
            *(Module(f"self_attn.{name}_norm", (size,)) for name in normed),
            *[Module("self_attn.sinks", (self.heads,), is_parameter=True)] * self.sinks,
        ]

    def cache_shapes(self, batch: int, max_length: int, dtype: DTypeLike) -> LayerCache:
        """Its cache, with a `ShapeDtypeStruct` for each array. A cache starts as zeros."""

        def slots(count: int) -> ContiguousCache:
            shape: Any = jax.ShapeDtypeStruct((batch, self.kv_heads, count, self.head_dim), dtype)
            return ContiguousCache(shape, shape)

        if self.cache_of is not None:
            return NoCache(max_length)
        # A later layer's queries need the keys that a window has dropped by then.
        if self.window is None or self.shares_cache:
            return slots(max_length)
        return WindowCache(slots(min(max_length, self.window)), self.window, max_length)

    def writer_input(
        self, block: Block, x: jax.Array, cache: Any, positions: Positions, compute: Compute
    ) -> tuple[jax.Array, Any]:
        """With `cache_of`, `cache` is that layer's, and already holds the new tokens."""
        batch, time, _ = x.shape

        def to_heads(layer: Linear) -> jax.Array:
            y = self.norm.then_linear(block, x, layer, compute)
            return y.reshape(batch, time, y.shape[-1] // self.head_dim, self.head_dim)

        parts = [to_heads(layer) for layer in block.qkv_proj]
        if len(parts) < len(self.readers):
            parts = jnp.split(parts[0], np.cumsum(self._reader_heads[:-1]), axis=2)
        q, k, v = (parts[0], parts[1], parts[-1]) if parts[1:] else (parts[0], None, None)
        q, gate = (q[:, :, 0::2], q[:, :, 1::2]) if self.output_gate else (q, None)
        sinks = block.sinks if self.sinks else None
        scores = Scores(self.scale, self.window, sinks, self._head_norms(block), gate)
        mixed, cache = cache.attend(q, k, v, positions, scores, compute.implementation)
        return mixed.reshape(batch, time, self.heads * self.head_dim), cache

    def _head_norms(self, block: Block) -> HeadNorms:
        appends, offset = self.cache_of is None, self.norm.offset
        return HeadNorms(
            block.q_norm if self.qk_norm else None,
            block.k_norm if self.qk_norm and appends else None,
            jnp.full(self.head_dim, 1 - offset, "f4") if self.value_norm and appends else None,
            self.norm.epsilon,
            offset,
        )
