"""Gemma 4's per-layer embeddings: each layer gets a small embedding of the token, too."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp

from jquant.layers.cache import LayerCache
from jquant.layers.linear import Compute, embed, linear
from jquant.layers.module import Block, Module
from jquant.layers.norm import Norm
from jquant.layers.rope import Positions
from jquant.packed.weight import INPUTS


@dataclasses.dataclass(frozen=True)
class LayerEmbeddings:
    """Makes an embedding of `size` for each layer, from a table and the first block's input."""

    vocab_size: int
    hidden_size: int
    layers: int
    size: int
    norm: Norm

    def modules(self) -> list[Module]:
        total = self.layers * self.size
        return [
            Module("embed_tokens_per_layer", (self.vocab_size, total), "embedding"),
            Module("per_layer_model_projection", (total, self.hidden_size), "dense_linear"),
            self.norm.module(self.size),
        ]

    def __call__(
        self, weights: Block, ids: jax.Array, x: jax.Array, compute: Compute
    ) -> list[jax.Array]:
        shape = *ids.shape, self.layers, self.size
        rows = embed(weights.embed_tokens_per_layer, ids, x.dtype, compute.implementation)
        projected = linear(x, weights.per_layer_model_projection, compute) * self.hidden_size**-0.5
        both = self.norm(weights, projected.reshape(shape)) + rows.reshape(shape) * self.size**0.5
        return list(jnp.unstack(both * 2**-0.5, axis=2))


@dataclasses.dataclass(frozen=True)
class EmbeddingGate:
    """The `Sublayer` that takes a layer's embedding in: ``writer(gelu(gate(x)) * embedding)``."""

    hidden_size: int
    size: int
    post_norm: Norm

    norm: ClassVar[None] = None
    readers: ClassVar[tuple[str, ...]] = ("per_layer_input_gate",)
    joined: ClassVar[str] = "per_layer_input_gate"
    writer: ClassVar[str] = "per_layer_projection"

    def modules(self) -> list[Module]:
        return [
            Module(self.joined, (self.size, self.hidden_size), "linear"),
            Module(self.writer, (self.hidden_size, self.size), "linear", INPUTS),
        ]

    def writer_input(
        self, block: Block, x: jax.Array, cache: LayerCache, positions: Positions, compute: Compute
    ) -> tuple[jax.Array, LayerCache]:
        assert positions.embedding is not None
        gate = linear(x, block.per_layer_input_gate[0], compute)
        return jax.nn.gelu(gate) * positions.embedding, cache
