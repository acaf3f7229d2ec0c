"""A block's weights: how a checkpoint names each, and the pytree that holds them."""

import types
from typing import Any, NamedTuple

import jax

from jquant.packed.weight import OUTPUTS
from jquant.quantization.recipe import Role


class Module(NamedTuple):
    """A torch module that holds a weight, or a parameter that stands by itself.

    Attributes:
        path: Its name in a checkpoint, such as ``"mlp.up_proj"`` within a block.
        shape: Of its weight. A stack of experts has a leading axis.
        role: Decides the width that it is quantized to.
        split: The axis of a matrix that tensor parallelism divides.
        bias: Whether it has one.
        is_parameter: Whether its tensors are ``path`` and ``path_bias``, and not ``path.weight``
            and ``path.bias``.
        alias: Its attribute of `Block`, if that is not the last part of `path`.
        float32: Whether it stays in float32 whatever the model's dtype.
    """

    path: str
    shape: tuple[int, ...]
    role: Role = "dense"
    split: int = OUTPUTS
    bias: bool = False
    is_parameter: bool = False
    alias: str | None = None
    float32: bool = False

    @property
    def name(self) -> str:
        return self.alias or self.path.rpartition(".")[2]

    @property
    def is_linear(self) -> bool:
        """Whether a `Block` holds it as a `Linear`, and not as a bare array."""
        return self.role in ("linear", "dense_linear")

    def tensor_names(self, prefix: str) -> tuple[str, str]:
        """Of its weight and of the bias that it may have."""
        path = prefix + self.path
        return (path, f"{path}_bias") if self.is_parameter else (f"{path}.weight", f"{path}.bias")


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
