"""The gated MLP, as a `Sublayer`."""

import dataclasses
from typing import ClassVar

import jax

from jquant.layers.cache import LayerCache
from jquant.layers.linear import Compute
from jquant.layers.module import Block, Module
from jquant.layers.norm import Norm
from jquant.layers.rope import Positions
from jquant.packed.weight import INPUTS
from pallas_kernels import Activation, gated_unit


@dataclasses.dataclass(frozen=True)
class GatedMLP:
    """``down(activation(gate(x)) * up(x))`` with `width` units.

    Attributes:
        path: Of its modules in a block.
        output_gate: The path of a layer with one output, whose sigmoid multiplies the result.
    """

    hidden_size: int
    norm: Norm
    width: int
    bias: bool = False
    activation: Activation = "silu"
    post_norm: Norm | None = None
    path: str = "mlp"
    output_gate: str | None = None

    readers: ClassVar[tuple[str, ...]] = "gate_proj", "up_proj"
    joined: ClassVar[str] = "gate_up_proj"
    writer: ClassVar[str] = "down_proj"

    def modules(self) -> list[Module]:
        shape = self.width, self.hidden_size
        modules = [
            self.norm.module(self.hidden_size),
            *(Module(f"{self.path}.{n}", shape, "linear", bias=self.bias) for n in self.readers),
            Module(f"{self.path}.down_proj", shape[::-1], "linear", INPUTS, self.bias),
        ]
        if self.output_gate is not None:
            shape = 1, self.hidden_size
            modules.append(Module(self.output_gate, shape, "dense_linear", alias="mlp_output_gate"))
        return modules

    def writer_input(
        self, block: Block, x: jax.Array, cache: LayerCache, positions: Positions, compute: Compute
    ) -> tuple[jax.Array, LayerCache]:
        layers = block.gate_up_proj
        if len(layers) == 1:
            units = self.norm.then_linear(block, x, layers[0], compute, gated=self.activation)
        else:  # Layers that could not be joined stay in the dtype of x throughout.
            gate, up = (self.norm.then_linear(block, x, layer, compute) for layer in layers)
            units = gated_unit(self.activation, gate, up)
        return units, cache

    def gate_output(self, block: Block, x: jax.Array, y: jax.Array, compute: Compute) -> jax.Array:
        """Applies the `output_gate` to y, the result for x."""
        return y * jax.nn.sigmoid(self.norm.then_linear(block, x, block.mlp_output_gate, compute))
