"""Between the tensors that a family's files hold and those in its spec's table.

The table has each projection by itself, and a layer's experts as stacks ``[experts, out, in]``.
Files may fuse projections, and may have a module for each expert.
"""

import ctypes
import platform
import re
from collections.abc import Iterable, Iterator, Mapping

import jax.numpy as jnp
import numpy as np

from jquant.array import QuantizedArray, stack
from jquant.layers.linear import Matrix
from jquant.layers.module import Module
from jquant.models import rows
from jquant.models.spec import ModelSpec
from jquant.packed import joining

FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_ONE_EXPERT = re.compile(r"(.*\.experts)\.(0|[1-9][0-9]{0,8})\.(\w+)\.(weight|bias)")
_STACK = re.compile(r"(.*\.experts)\.(\w+_proj)(_bias|\.weight|)")

Tensors = Iterator[tuple[str, Matrix]]


def from_stored(spec: ModelSpec, stored: Iterable[tuple[str, Matrix]]) -> Tensors:
    """Yields the table's tensors as they become whole, and any that it has no place for."""
    table, naming = spec.tensors(), spec.naming
    waiting: dict[str, dict[int, Matrix]] = {}
    seen: dict[str, str] = {}
    for stored_name, tensor in stored:
        if not naming.is_used(stored_name):
            continue
        name = naming.read(stored_name)
        if seen.setdefault(name, stored_name) != stored_name:
            raise ValueError(
                f"The checkpoint holds one tensor twice: as {seen[name]} and as {stored_name}."
            )
        if (found := _find_expert(name, table)) is None:
            yield from _unfuse(spec, table, name, stored_name, tensor)
            continue
        name, index = found
        count, *shape = table[name].shape
        check_tensor(stored_name, tensor, tuple(shape))
        waiting.setdefault(name, {})[index] = tensor
        if len(waiting[name]) == count:
            yield name, _stack(naming.write(name), waiting.pop(name))
            _return_freed_memory()
    for name, experts in waiting.items():
        index = next(i for i in range(table[name].shape[0]) if i not in experts)
        raise ValueError(
            f"The checkpoint lacks {naming.write(_of_expert(name, index))}: config.json calls for "
            f"{table[name].shape[0]} experts, and it has {len(experts)} there."
        )


def to_stored(spec: ModelSpec, tensors: Mapping[str, Matrix]) -> dict[str, Matrix]:
    """The table's `tensors` as the family's own tools arrange them.

    Those tools save quantized experts one by one, but for gpt-oss's MXFP4.
    """
    naming, left, stored = spec.naming, dict(tensors), {}
    while left:
        name = next(iter(left))
        is_stack = _STACK.fullmatch(name) is not None
        if is_stack and not _stays_stacked(spec, name, tensors):
            experts = left.pop(name)
            stored.update({_of_expert(name, i): experts[i] for i in range(len(experts))})
            continue
        fused, parts = _fused_with(name) if is_stack or naming.fused else (name, [name])
        pieces = [left.pop(part) for part in parts]
        tensor = rows.fuse(pieces, _is_bias(name)) if len(parts) > 1 else pieces[0]
        if tensor is None:  # Their act-orders differ, say.
            stored.update(zip(parts, pieces, strict=True))
            continue
        if is_stack and naming.experts == "interleaved":
            if len(parts) > 1:
                order = np.arange(rows.count(tensor, _is_bias(name))).reshape(2, -1).T.ravel()
                tensor = rows.take(tensor, order, _is_bias(name))
            tensor = tensor.mT if _is_dense_stack(tensor) else tensor
        stored[fused] = tensor
    return {naming.write(name): tensor for name, tensor in stored.items()}


def check_tensor(name: str, tensor: Matrix, shape: tuple[int, ...]) -> None:
    if tuple(tensor.shape) != shape:
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}, but config.json calls for {list(shape)}."
        )
    if not jnp.issubdtype(tensor.dtype, jnp.floating) or tensor.dtype.itemsize < 2:
        raise TypeError(f"{name} must be float16, bfloat16 or float32; got {tensor.dtype}.")


def _find_expert(name: str, table: Mapping[str, Module]) -> tuple[str, int] | None:
    """The stack that one expert's tensor belongs to, and its place there."""
    if match := _ONE_EXPERT.fullmatch(name):
        path, index, projection, kind = match.groups()
        whole = f"{path}.{projection}{'_bias' if kind == 'bias' else ''}"
        if whole in table and int(index) < table[whole].shape[0]:
            return whole, int(index)
    return None


def _of_expert(name: str, index: int) -> str:
    """Undoes `_find_expert`."""
    path, _, projection = name.removesuffix("_bias").rpartition(".")
    return f"{path}.{index}.{projection}.{'bias' if _is_bias(name) else 'weight'}"


def _stack(name: str, by_index: Mapping[int, Matrix]) -> Matrix:
    experts = [by_index[i] for i in range(len(by_index))]
    quantized = [w for w in experts if isinstance(w, QuantizedArray)]
    if not quantized:
        return jnp.stack(experts)  # type: ignore[arg-type]
    reason: str | None = "some are dense and others quantized"
    if len(quantized) == len(experts):
        reason = joining.why_not_stackable([w.packed for w in quantized])
    if reason:
        raise ValueError(f"The experts of {name} must share one format, but {reason}.")
    return stack(quantized)


def _return_freed_memory() -> None:
    """glibc keeps the pages of small arrays, such as one expert's, and no stack could use them."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _unfuse(
    spec: ModelSpec, table: Mapping[str, Module], name: str, stored_name: str, tensor: Matrix
) -> Tensors:
    """The table's tensors that a stored one holds: itself, unless it is fused or transposed."""
    is_stack, is_bias = _STACK.fullmatch(name) is not None, _is_bias(name)
    if not (is_stack or spec.naming.fused):
        yield name, tensor
        return
    name = name.removesuffix(".weight") if is_stack else name
    fused = next((key for key in FUSED if f".{key}" in name), None)
    parts = [name] if fused is None else [name.replace(fused, part) for part in FUSED[fused]]
    if not all(part in table for part in parts) or not (fused or is_stack):
        yield name, tensor
        return
    is_interleaved = is_stack and spec.naming.experts == "interleaved"
    is_transposed = is_interleaved and _is_dense_stack(tensor)
    sizes = [rows.count(table[part], is_bias) for part in parts]
    shape = list(table[parts[0]].shape)
    shape[-1 if is_bias else -2] = sum(sizes)
    check_tensor(stored_name, tensor, (*shape[:-2], *shape[-2:][:: -1 if is_transposed else 1]))
    tensor = tensor.mT if is_transposed else tensor
    if is_interleaved and len(parts) > 1:
        tensor = rows.take(tensor, np.arange(sum(sizes)).reshape(-1, 2).T.ravel(), is_bias)
    yield from zip(parts, rows.split(tensor, sizes, is_bias), strict=True)


def _stays_stacked(spec: ModelSpec, name: str, tensors: Mapping[str, Matrix]) -> bool:
    """Whether the layer that holds the stack `name` is saved as stacks."""
    path = name.rpartition(".")[0]
    stacks = [tensors[f"{path}.{part}"] for part in ("gate_proj", "up_proj", "down_proj")]
    encodings = {w.encoding if isinstance(w, QuantizedArray) else None for w in stacks}
    if encodings == {"mxfp4"}:
        return spec.naming.experts == "interleaved"
    return encodings == {None} and spec.naming.experts != "separate"


def _fused_with(name: str) -> tuple[str, list[str]]:
    """The fused tensor that begins with `name`, and its parts; else `name`, as its only part."""
    for fused, parts in FUSED.items():
        if (first := f".{parts[0]}") in name:
            return name.replace(first, f".{fused}"), [name.replace(first, f".{p}") for p in parts]
    return name, [name]


def _is_bias(name: str) -> bool:
    return name.endswith("bias")


def _is_dense_stack(tensor: Matrix) -> bool:
    return tensor.ndim == 3 and not isinstance(tensor, QuantizedArray)
