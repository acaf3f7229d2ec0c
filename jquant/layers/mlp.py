"""The gated MLP (SwiGLU), as a `Sublayer`."""

import dataclasses
from typing import ClassVar

import jax

from jquant.layers.cache import LayerCache
from jquant.layers.linear import Compute, Linear, linear
from jquant.layers.rope import Positions
from jquant.layers.sublayer import Block, Module
from jquant.packed.weight import INPUTS


@dataclasses.dataclass(frozen=True)
class GatedMLP:
    """``down(silu(gate(x)) * up(x))`` with `width` units, after an RMSNorm with `epsilon`."""

    hidden_size: int
    epsilon: float
    width: int
    bias: bool = False

    norm: ClassVar[str] = "post_attention_layernorm"
    readers: ClassVar[tuple[str, ...]] = "gate_proj", "up_proj"
    joined: ClassVar[str] = "gate_up_proj"
    writer: ClassVar[str] = "down_proj"

    def modules(self) -> list[Module]:
        shape = self.width, self.hidden_size
        return [
            Module(self.norm, (self.hidden_size,)),
            *(Module(f"mlp.{name}", shape, "linear", bias=self.bias) for name in self.readers),
            Module("mlp.down_proj", shape[::-1], "linear", INPUTS, self.bias),
        ]

    def writer_input(
        self,
        block: Block,
        x: jax.Array,
        cache: LayerCache,
        positions: Positions,
        compute: Compute,
    ) -> tuple[jax.Array, LayerCache]:
        def project(layer: Linear, gated: bool = False) -> jax.Array:
            norm = block.post_attention_layernorm
            return linear(x, layer, compute, norm, epsilon=self.epsilon, gated=gated)

        if len(block.gate_up_proj) == 1:
            return project(block.gate_up_proj[0], gated=True), cache
        gate, up = map(project, block.gate_up_proj)
        return jax.nn.silu(gate) * up, cache
