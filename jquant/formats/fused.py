"""Stacks of experts that a file holds in fused 3-D tensors.

A fused tensor is its matrices' tensors, one after the other. It is named after the stack, where a
module's tensor is named after ``weight``:

    a module    q_proj.weight        q_proj.weight_packed        q_proj.weight_scale
    a stack     experts.down_proj    experts.down_proj_packed    experts.down_proj_scale

So a format that reads and writes one matrix needs nothing more. Each matrix is read, repacked and
put into its place in the stack before the next is read.
"""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jquant.array import QuantizedArray, stack
from jquant.formats.base import Format, WritableFormat
from jquant.formats.module import WEIGHT, Geometry, Module, StoredTensor, join
from jquant.packed import stacks

_SHAPE, _G_IDX = "weight_shape", "weight_g_idx"


@dataclasses.dataclass(frozen=True)
class Fused(Module):
    """A stack's tensors, or those of one of its matrices, by the parts that a module would have.

    Attributes:
        name: The stack's.
        count: Its matrices.
        index: Which of them this is; None for all.
    """

    name: str
    count: int
    index: int | None = None

    def name_of(self, part: str) -> str:
        return _name_of(self.name, part)

    def error(self, part: str, problem: str) -> ValueError:
        if self.index is not None and part in self.parts:
            problem = f"{problem}, in matrix {self.index} of a stack of {self.count}"
        return super().error(part, problem)

    def matrix(self, index: int) -> "Fused":
        parts = {
            part: tensor if self._is_shared(part) else tensor.at(index)
            for part, tensor in self.parts.items()
        }
        return dataclasses.replace(self, parts=parts, index=index)

    def _is_shared(self, part: str) -> bool:
        """Whether one tensor serves all the matrices."""
        shape = self.parts[part].shape
        if part == _SHAPE or shape in ((), (1,)) or (part == _G_IDX and len(shape) == 1):
            return True
        if not shape[0] == self.count > 0:
            raise self.mismatch(part, f"a stack of {self.count} experts' weights")
        return False


def find(tensors: Mapping[str, StoredTensor], format: Format | None) -> dict[str, Fused]:
    """The stacks among a checkpoint's tensors, by name."""
    found = {}
    for codes, tensor in tensors.items():
        if format is not None and (name := _stack_of(codes, tensor, tensors, format)):
            own = {part: _name_of(name, part) for part in (WEIGHT, *format.parts)}
            parts = {part: tensors[stored] for part, stored in own.items() if stored in tensors}
            found[name] = Fused(path_of(name), parts, name, tensor.shape[0])
    return found


def path_of(name: str) -> str:
    """What a format's settings call the stack of this name."""
    return name.removesuffix(f".{WEIGHT}")


def is_stray(name: str, tensor: Any, format: Format) -> bool:
    """Whether a tensor that belongs to no stack is named like the scales of one."""
    suffixes = tuple(_name_of("_proj", part) for part in format.parts)
    return bool(format.fused_codes) and len(tensor.shape) > 2 and name.endswith(suffixes)


def reserved(dense: Mapping[str, Any], names: Collection[str], format: Format) -> list[str]:
    """Those of `dense` that would be read as part of a stack, beside the stacks `names`."""
    taken = {_name_of(name, part) for name in names for part in format.parts if format.fused_codes}
    return [n for n, tensor in dense.items() if n in taken or _stack_of(n, tensor, dense, format)]


def describe(format: Format, module: Module) -> Geometry:
    """`Format.describe`, for a stack too."""
    if not isinstance(module, Fused):
        return format.describe(module)
    return format.describe(module.matrix(0))._replace(stack=(module.count,))


def decode(format: Format, module: Module) -> QuantizedArray:
    """`Format.decode`, for a stack too."""
    if not isinstance(module, Fused):
        return format.decode(module)
    matrices = (format.decode(module.matrix(i)) for i in range(module.count))
    # Act-order decides how a matrix is packed, and so the stack's packing waits for all of them.
    return stack(matrices) if _G_IDX in module.parts else stacks.fill(module.count, matrices)


def encode(
    format: WritableFormat, name: str, w: QuantizedArray
) -> tuple[dict[str, Any], dict[str, str]]:
    """The tensors that store a matrix or a stack, by name, and the file's metadata for them."""
    if w.ndim == 2 or not format.fused_codes:
        path = format.module_path(name)
        arrays = {join(path, part): array for part, array in format.encode(path, w).items()}
        return arrays, format.notes(path, w)
    path, parts, lines = path_of(name), dict[str, np.ndarray](), dict[str, list[str]]()
    for i in range(len(w)):
        for part, array in format.encode(path, matrix := w[i]).items():
            if part not in parts:
                parts[part] = np.empty((len(w), *array.shape), array.dtype)
            parts[part][i] = array
        for key, note in format.notes(path, matrix).items():
            lines.setdefault(key.rpartition(".")[2], [""] * len(w))[i] = note
    # Published stacks have no shape beside them, so it is written only where it is needed.
    if parts.pop(_SHAPE, None) is not None and (path != name or w.shape[-1] * w.bits % 32):
        parts[_SHAPE] = np.array(w.shape, np.int64)
    notes = {_name_of(name, part): "\n".join(each) for part, each in lines.items()}
    return {_name_of(name, part): array for part, array in parts.items()}, notes


def _name_of(name: str, part: str) -> str:
    return name + part.removeprefix(WEIGHT)


def _stack_of(codes: str, tensor: Any, names: Collection[str], format: Format) -> str | None:
    """The stack whose codes this tensor holds, if any. `names` are all the tensors'."""
    if len(tensor.shape) < 3 or not (tensor.dtype.itemsize == 1 or tensor.dtype.kind in "iu"):
        return None
    for part in format.fused_codes:
        if part != WEIGHT and codes.endswith(suffix := _name_of("", part)):
            return codes.removesuffix(suffix)
    has_scales = any(_name_of(codes, part) in names for part in format.parts)
    return codes if WEIGHT in format.fused_codes and has_scales else None
