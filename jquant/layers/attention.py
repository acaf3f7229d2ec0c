"""Grouped-query attention, as a `Sublayer`."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jquant.layers.cache import LayerCache
from jquant.layers.contiguous_cache import ContiguousCache
from jquant.layers.linear import Compute, Linear, linear
from jquant.layers.rope import Frequencies, Positions
from jquant.layers.sublayer import Block, Module
from jquant.packed.weight import INPUTS
from pallas_kernels import rms_norm


@dataclasses.dataclass(frozen=True)
class Attention:
    """One layer's attention.

    Attributes:
        epsilon: Of its norms.
        scale: Multiplies the scores.
        window: How many tokens a token sees, itself included; None for all before it.
        qk_norm: Whether each head's queries and keys have an RMSNorm, before rope.
    """

    hidden_size: int
    epsilon: float
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    frequencies: Frequencies = dataclasses.field(repr=False)
    window: int | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False

    norm: ClassVar[str] = "input_layernorm"
    readers: ClassVar[tuple[str, ...]] = "q_proj", "k_proj", "v_proj"
    joined: ClassVar[str] = "qkv_proj"
    writer: ClassVar[str] = "o_proj"

    def modules(self) -> list[Module]:
        hidden, q, kv = self.hidden_size, self.heads * self.head_dim, self.kv_heads * self.head_dim
        return [
            Module(self.norm, (hidden,)),
            *(
                Module(f"self_attn.{name}", (outputs, hidden), "linear", bias=self.qkv_bias)
                for name, outputs in zip(self.readers, (q, kv, kv), strict=True)
            ),
            Module("self_attn.o_proj", (hidden, q), "linear", INPUTS, self.output_bias),
            *(Module(f"self_attn.{n}_norm", (self.head_dim,)) for n in "qk" if self.qk_norm),
        ]

    def cache_shapes(self, batch: int, max_length: int, dtype: DTypeLike) -> LayerCache:
        """Its cache, with a `ShapeDtypeStruct` for each array. A cache starts as zeros."""
        shape: Any = jax.ShapeDtypeStruct((batch, self.kv_heads, max_length, self.head_dim), dtype)
        return ContiguousCache(shape, shape)

    def writer_input(
        self,
        block: Block,
        x: jax.Array,
        cache: LayerCache,
        positions: Positions,
        compute: Compute,
    ) -> tuple[jax.Array, LayerCache]:
        batch, time, _ = x.shape

        def to_heads(layer: Linear) -> jax.Array:
            y = linear(x, layer, compute, block.input_layernorm, epsilon=self.epsilon)
            return y.reshape(batch, time, y.shape[-1] // self.head_dim, self.head_dim)

        parts = [to_heads(layer) for layer in block.qkv_proj]
        cuts = self.heads, self.heads + self.kv_heads
        q, k, v = jnp.split(parts[0], cuts, axis=2) if len(parts) == 1 else parts
        if self.qk_norm:
            q, k = rms_norm(q, block.q_norm, self.epsilon), rms_norm(k, block.k_norm, self.epsilon)
        mixed, cache = cache.attend(
            q, k, v, positions, self.window, self.scale, compute.implementation
        )
        return mixed.reshape(batch, time, self.heads * self.head_dim), cache
