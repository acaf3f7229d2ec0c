"""Which devices each tensor of a checkpoint goes to."""

import fnmatch
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from jquant.array import QuantizedArray
from jquant.packed import meshes, sharding

Choice: TypeAlias = Sharding | PartitionSpec | None
Shardings: TypeAlias = Mapping[str, Choice] | Callable[[str, tuple[int, ...]], Choice]
Tensor: TypeAlias = QuantizedArray | jax.Array | np.ndarray


class Placement:
    """Puts tensors on their devices. `jquant.load` documents `mesh` and `shardings`."""

    def __init__(self, mesh: Mesh | None = None, shardings: Shardings | None = None) -> None:
        if not isinstance(mesh, Mesh | None):
            raise TypeError(f"mesh must come from jax.make_mesh; got {type(mesh).__name__}.")
        if not (shardings is None or isinstance(shardings, Mapping) or callable(shardings)):
            raise TypeError(
                "shardings must map names or patterns, such as '*.up_proj.weight', to shardings, "
                f"or be a function of a name and a shape; got {type(shardings).__name__}."
            )
        self._mesh, self._shardings = mesh, shardings
        given = shardings.values() if isinstance(shardings, Mapping) else ()
        named = next((choice for choice in given if isinstance(choice, NamedSharding)), None)
        self._elsewhere = named and NamedSharding(named.mesh, PartitionSpec())

    @property
    def is_given(self) -> bool:
        """Whether there is a mesh or shardings. If not, tensors go to the default device."""
        return self._mesh is not None or self._shardings is not None

    def check_names(self, names: Collection[str]) -> None:
        """Refuses a pattern that fits none of `names`."""
        for pattern in self._shardings if isinstance(self._shardings, Mapping) else ():
            if not any(_fits(name, pattern) for name in names):
                raise ValueError(
                    f"shardings has {pattern!r}, which fits no tensor. Their names look like "
                    f"{max(names, default='')!r}; '*' stands for any text."
                )

    def __call__(
        self, name: str, tensor: Tensor, sides: Sequence[int] | None = None
    ) -> QuantizedArray | jax.Array:
        """`sides` are the axes of a matrix or a 3-D stack that a mesh may split, best first.

        By default a matrix is split by its outputs, and a quantized stack by expert or else by its
        outputs.
        """
        if sides is None:
            is_split = tensor.ndim == 2 or isinstance(tensor, QuantizedArray)
            sides = range(tensor.ndim - 1) if is_split else ()
        target = self._target(name, tensor, sides)
        try:
            return _put(tensor, target)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from error

    def _target(self, name: str, tensor: Tensor, sides: Sequence[int]) -> Sharding | None:
        if isinstance(self._shardings, Mapping):
            fitting = (c for pattern, c in self._shardings.items() if _fits(name, pattern))
            choice = self._shardings.get(name, next(fitting, None))
        else:
            choice = None if self._shardings is None else self._shardings(name, tensor.shape)
        if choice is None:
            return self._elsewhere if self._mesh is None else _split(self._mesh, tensor, sides)
        if isinstance(choice, PartitionSpec) and self._mesh is not None:
            return NamedSharding(self._mesh, choice)
        if not isinstance(choice, Sharding):
            raise TypeError(
                f"The sharding of {name} must be a jax.sharding.Sharding, or a PartitionSpec "
                f"together with mesh=; got {choice!r}."
            )
        return choice


def _split(mesh: Mesh, tensor: Tensor, sides: Sequence[int]) -> NamedSharding:
    axis = meshes.model_axis(mesh)
    for side in sides if tensor.ndim in (2, 3) else ():
        if _can_split(tensor, side, mesh.shape[axis]):
            spec = (axis if d == side % tensor.ndim else None for d in range(tensor.ndim))
            return NamedSharding(mesh, PartitionSpec(*spec))
    return NamedSharding(mesh, PartitionSpec())


def _fits(name: str, pattern: str) -> bool:
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


def _can_split(tensor: Tensor, side: int, count: int) -> bool:
    from_end = side % tensor.ndim - tensor.ndim
    if not isinstance(tensor, QuantizedArray) or from_end < -2:
        return tensor.shape[side] % count == 0
    by_outputs = (from_end == -2) != tensor.packed.transposed
    grid = (count, 1) if by_outputs else (1, count)
    return sharding.why_not_divisible(tensor.packed, grid) is None


def _put(tensor: Tensor, target: Sharding | None) -> Any:
    quantized = isinstance(tensor, QuantizedArray)
    if not isinstance(target, NamedSharding):
        return tensor if quantized and target is None else jax.device_put(tensor, target)
    return (
        tensor.shard(target) if isinstance(tensor, QuantizedArray) else meshes.place(tensor, target)
    )
