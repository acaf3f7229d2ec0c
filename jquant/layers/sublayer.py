"""What attention and the MLP have in common: ``x + writer(f(readers(norm(x))))``."""

import types
from typing import Any, ClassVar, NamedTuple, Protocol

import jax

from jquant.layers.cache import LayerCache
from jquant.layers.linear import Compute
from jquant.layers.rope import Positions
from jquant.packed.weight import OUTPUTS
from jquant.quantization.recipe import Role


class Module(NamedTuple):
    """A torch module that holds a weight.

    Attributes:
        path: Its name in a checkpoint, such as ``"mlp.up_proj"`` within a block.
        shape: Of its weight.
        role: Decides the width that it is quantized to.
        split: The axis that tensor parallelism divides.
        bias: Whether it has one.
    """

    path: str
    shape: tuple[int, ...]
    role: Role = "dense"
    split: int = OUTPUTS
    bias: bool = False

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]


class Block(types.SimpleNamespace):
    """One block's weights, as attributes with their modules' names. It is a pytree."""

    def _replace(self, **weights: Any) -> "Block":
        return Block(**vars(self) | weights)


jax.tree_util.register_pytree_with_keys(
    Block,
    lambda b: ([(jax.tree_util.GetAttrKey(n), w) for n, w in vars(b).items()], tuple(vars(b))),
    lambda names, weights: Block(**dict(zip(names, weights, strict=True))),
    lambda block: (vars(block).values(), tuple(vars(block))),
)


class Sublayer(Protocol):
    """Half of a block. It must be hashable, since `jit` takes it as a static argument.

    Attributes:
        norm, readers, writer: Its modules' names.
        joined: The attribute of `Block` that holds the readers: as a tuple of one `Linear` where
            they could be concatenated, else of one for each.
    """

    norm: ClassVar[str]
    readers: ClassVar[tuple[str, ...]]
    joined: ClassVar[str]
    writer: ClassVar[str]

    def modules(self) -> list[Module]: ...

    def writer_input(
        self,
        block: Block,
        x: jax.Array,
        cache: LayerCache,
        positions: Positions,
        compute: Compute,
    ) -> tuple[jax.Array, LayerCache]:
        """``f(readers(norm(x)))`` for x ``[batch, time, hidden]``, and the cache after it."""
