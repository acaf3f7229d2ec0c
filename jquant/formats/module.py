"""A quantized module as it is stored in a file, and the checks that every format makes on it."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from jquant.formats.messages import printable
from pallas_kernels import SCALE_DTYPES

WORDS = ("int32", "uint32")
INDICES = ("int32", "int64", "int16", "uint32")
SCALES = SCALE_DTYPES
WEIGHT = "weight"
STACKED = "holds a stack of experts' weights, which is not supported in this format"


class StoredTensor(Protocol):
    """What a file's header says of a tensor, and a way to read it."""

    @property
    def file(self) -> str: ...
    @property
    def dtype(self) -> np.dtype: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def note(self) -> str | None:
        """The file's metadata under the tensor's name."""

    @property
    def is_readable(self) -> bool:
        """False if the data has not been downloaded, or the file ends before it does."""

    def read(self) -> np.ndarray: ...
    def at(self, index: int) -> "StoredTensor":
        """One item along the first axis, with its own line of the note."""


class Geometry(NamedTuple):
    """What is known of a quantized weight before its data is read."""

    out_features: int
    in_features: int
    bits: int
    group_size: int | None
    act_order: bool = False
    transposed: bool = False  # It loads as ``w.T``, with the shape [in_features, out_features].
    encoding: str = "int"
    group_rows: int | None = 1  # Rows that share a stored scale; None for all of them.
    stack: tuple[int, ...] = ()  # The leading axes.


def join(path: str, part: str) -> str:
    return f"{path}.{part}" if path else part


@dataclasses.dataclass(frozen=True)
class Module:
    """The tensors ``<path>.<part>`` that together hold one weight, by part."""

    path: str
    parts: Mapping[str, StoredTensor]

    def name_of(self, part: str) -> str:
        return join(self.path, part)

    def error(self, part: str, problem: str) -> ValueError:
        """An error that names the file and the tensor."""
        tensor = self.parts.get(part) or next(iter(self.parts.values()))
        return ValueError(f"{tensor.file}: tensor {self.name_of(part)!r} {problem}.")

    def require(
        self, part: str, dtypes: Sequence[str], *shape: int | None, why: str = ""
    ) -> tuple[int, ...]:
        """Checks a part and returns its shape. None in `shape` stands for any size but 0."""
        if part not in self.parts:
            raise self.error(part, f"is missing{why and f' ({why})'}")
        tensor = self.parts[part]
        if tensor.dtype.name not in dtypes:
            raise self.error(part, f"must be {' or '.join(dtypes)}; got {tensor.dtype}")
        if len(tensor.shape) != len(shape) or any(
            size == 0 or wanted not in (None, size)
            for size, wanted in zip(tensor.shape, shape, strict=True)
        ):
            sizes = ", ".join("any" if size is None else str(size) for size in shape)
            raise self.error(
                part, f"must have shape [{sizes}]{why and f' ({why})'}; got {list(tensor.shape)}"
            )
        return tensor.shape

    def allow_only(self, parts: Sequence[str], kind: str) -> None:
        """Refuses any other part: ignoring it might give another weight than was meant."""
        if extra := [part for part in self.parts if part not in parts]:
            raise self.error(extra[0], f"has no meaning in a module of {kind}")

    @contextlib.contextmanager
    def blaming(self, part: str) -> Iterator[None]:
        """Adds the names of the file and the tensor to a ValueError."""
        try:
            yield
        except ValueError as error:
            raise self.error(part, f"cannot be used: {str(error).rstrip('.')}") from None

    def mismatch(self, part: str, wanted: str) -> ValueError:
        """An error for shapes that contradict one another, where any of them may be at fault."""
        shapes = ", ".join(
            f"{printable(self.name_of(name))} {list(tensor.shape)}"
            + (f" in {tensor.file}" if tensor.file != self.parts[part].file else "")
            for name, tensor in self.parts.items()
        )
        return self.error(part, f"does not fit {wanted}. The module's tensors are {shapes}")

    def read(self, part: str) -> np.ndarray:
        return self.parts[part].read()

    def check_groups(self, part: str, g_idx: np.ndarray, groups: int) -> None:
        if g_idx.min() < 0 or g_idx.max() >= groups:
            raise self.error(
                part,
                f"must name groups 0 to {groups - 1}; got values from {g_idx.min()} to "
                f"{g_idx.max()}",
            )
        # Packing pads every group to the size of the largest, which could fill the memory.
        if (largest := np.bincount(g_idx.astype(np.int64)).max()) * groups > 8 * len(g_idx) + 4096:
            raise self.error(
                part,
                f"must share the inputs about evenly among {groups} groups; got {largest} of "
                f"{len(g_idx)} in one",
            )
