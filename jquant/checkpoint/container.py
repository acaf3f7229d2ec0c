"""The tensors of a checkpoint, with the small files that travel with them."""

import copy
import dataclasses
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import jax

from jquant.array import QuantizedArray


@dataclasses.dataclass(frozen=True)
class _Static:
    """Everything but the arrays: the part that JAX compares to match two pytrees."""

    names: tuple[str, ...]
    config: dict[str, Any] = dataclasses.field(hash=False, repr=False)
    files: dict[str, bytes] = dataclasses.field(hash=False, repr=False)


@jax.tree_util.register_pytree_with_keys_class
class Checkpoint(Mapping[str, Any]):
    """A read-only mapping and a pytree: `QuantizedArray` or `jax.Array`, by PyTorch name.

    Args:
        tensors: The weights. A quantized module is named ``"<path>.weight"``.
        config: The contents of ``config.json``.
        files: Companion files, such as ``tokenizer.json``, by name. `jquant.save` writes them.
    """

    def __init__(
        self,
        tensors: Mapping[str, Any],
        config: Mapping[str, Any] | None = None,
        files: Mapping[str, bytes] | None = None,
    ) -> None:
        config, files = {} if config is None else config, {} if files is None else files
        for label, value in ("tensors", tensors), ("config", config), ("files", files):
            if not isinstance(value, Mapping):
                raise TypeError(f"{label} must be a mapping; got {type(value).__name__}.")
            if odd := [key for key in value if not isinstance(key, str)]:
                raise TypeError(f"The keys of {label} must be strings; got {odd[0]!r}.")
        for name, content in files.items():
            if not isinstance(content, bytes):
                raise TypeError(f"files[{name!r}] must be bytes; got {type(content).__name__}.")
        self._tensors = {name: tensors[name] for name in sorted(tensors)}
        self._static = _Static(tuple(self._tensors), copy.deepcopy(dict(config)), dict(files))

    @property
    def config(self) -> dict[str, Any]:
        """``config.json``; empty if there was none."""
        return self._static.config

    @property
    def files(self) -> Mapping[str, bytes]:
        """The companion files, by name."""
        return types.MappingProxyType(self._static.files)

    def __getitem__(self, name: str) -> Any:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        quantized = sum(isinstance(value, QuantizedArray) for value in self.values())
        return f"Checkpoint({len(self)} tensors, {quantized} quantized)"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], _Static]:
        return [(jax.tree_util.DictKey(name), value) for name, value in self.items()], self._static

    @classmethod
    def tree_unflatten(cls, static: _Static, values: Iterable[Any]) -> Self:
        checkpoint = object.__new__(cls)
        checkpoint._tensors = dict(zip(static.names, values, strict=True))
        checkpoint._static = static
        return checkpoint
