"""Reading and writing safetensors files.

The data is read here, not by the safetensors library, because that saves a copy: on a CPU it goes
into aligned memory, which JAX uses as it is. For a GPU the file is memory-mapped instead, since
allocating host memory takes ten times as long as the copy to the card.
"""

import dataclasses
import io
import math
import mmap
import os
import pathlib
import reprlib
import sys
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from jquant.checkpoint import limits
from jquant.checkpoint.read_ahead import loads_onto_gpu

_ALIGNMENT = 64  # XLA uses a host buffer without copying it only if it is aligned to this.
_MAP_BYTES = 2**18

DTYPES = {
    code: jnp.dtype(name)
    for code, name in {
        "BOOL": "bool",
        **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
        **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
        **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
        "BF16": "bfloat16",
        "F8_E4M3": "float8_e4m3fn",
        "F8_E5M2": "float8_e5m2",
        "F8_E8M0": "float8_e8m0fnu",
        "C64": "complex64",
    }.items()
}


@dataclasses.dataclass(frozen=True)
class File:
    """A safetensors file. `stream` is None for a remote one, of which only the header is known."""

    label: str
    size: int
    stream: io.FileIO | None = None

    def read(self, offset: int, size: int, what: str) -> np.ndarray:
        """The bytes at `offset`. Only when loading onto a GPU may several threads call this."""
        assert self.stream is not None
        truncated = f"{self.label} is truncated: it ends inside {what}. Download or copy it again."
        if offset + size > self.size:
            raise ValueError(truncated)
        if size and loads_onto_gpu():
            skipped = offset % mmap.ALLOCATIONGRANULARITY
            flags = mmap.MAP_PRIVATE | mmap.MAP_POPULATE
            pages = mmap.mmap(
                self.stream.fileno(), skipped + size, flags, mmap.PROT_READ, offset=offset - skipped
            )
            return np.frombuffer(pages, np.uint8, offset=skipped)
        data, done = _allocate(size), 0
        self.stream.seek(offset)
        while done < size:
            if not (count := self.stream.readinto(data.data[done:])):
                raise ValueError(truncated)
            done += count
        return data


@dataclasses.dataclass(frozen=True)
class Tensor:
    """A tensor that has not been read yet."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    note: str | None
    offset: int
    source: File

    @property
    def file(self) -> str:
        return self.source.label

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_readable(self) -> bool:
        return self.source.stream is not None and self.truncation() is None

    def truncation(self) -> str | None:
        """What to tell the user if the file ends before this tensor does."""
        if (end := self.offset + self.nbytes) <= self.source.size:
            return None
        return (
            f"{self.file} is truncated: tensor {self.name!r} ends at byte {end:,}, but the file "
            f"has {self.source.size:,}. Download or copy it again."
        )

    def read(self) -> np.ndarray:
        data = self.source.read(self.offset, self.nbytes, f"tensor {self.name!r}")
        return data.view(self.dtype).reshape(self.shape)

    def at(self, index: int) -> "Tensor":
        """See `StoredTensor.at`."""
        lines = (self.note or "").split("\n")
        note = lines[index] if len(lines) == self.shape[0] else None
        offset = self.offset + index * self.nbytes // self.shape[0]
        return Tensor(self.name, self.dtype, self.shape[1:], note, offset, self.source)


@dataclasses.dataclass(frozen=True)
class Header:
    tensors: dict[str, Tensor]  # In the file's order.
    metadata: dict[str, str]


def read_header(stream: io.FileIO, label: str) -> Header:
    """Reads an open file's header. Its tensors can be read for as long as the file stays open."""
    source = File(label, os.fstat(stream.fileno()).st_size, stream)
    start = source.read(0, 8, "the header").tobytes()
    if limits.is_lfs_pointer(start):
        raise ValueError(f"{source.label} is a Git LFS pointer, not weights: run `git lfs pull`.")
    if start.startswith(b"GGUF"):
        raise ValueError(
            f"{source.label} is a GGUF file under another name: GGUF is not supported."
        )
    length = int.from_bytes(start, "little")
    if length > limits.HEADER_BYTES:
        raise ValueError(
            f"{source.label} is not a safetensors file, or its header is too large: it claims "
            f"{length:,} bytes, where the limit is {limits.HEADER_BYTES:,}."
        )
    return parse_header(source.read(8, length, "the header").tobytes(), source)


def parse_header(text: bytes, source: File) -> Header:
    """Checks a header's JSON. `Tensor.truncation` tells whether the data is all there."""
    label, data_at = f"The header of {source.label}", 8 + len(text)
    entries = limits.parse_object(label, text)
    metadata = entries.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise ValueError(f"{label} has metadata that is not a table of strings.")
    tensors = [
        _parse_entry(name, entry, metadata.get(name), data_at, source)
        for name, entry in entries.items()
    ]
    tensors.sort(key=lambda tensor: (tensor.offset, tensor.nbytes))
    end = data_at
    for tensor in tensors:
        if tensor.offset < end:
            raise ValueError(f"{source.label}: tensor {tensor.name!r} overlaps the one before it.")
        end = tensor.offset + tensor.nbytes
    return Header({tensor.name: tensor for tensor in tensors}, metadata)


def write(path: pathlib.Path, arrays: Mapping[str, Any], metadata: Mapping[str, str]) -> None:
    host = {name: to_host(array) for name, array in arrays.items()}
    path.touch()
    mode = path.stat().st_mode  # safetensors would make the file private, whatever the umask.
    try:
        safetensors.numpy.save_file(host, path, dict(metadata))
    except safetensors.SafetensorError as error:
        raise OSError(f"Could not write {path.name}: {error}") from None
    path.chmod(mode)


def to_host(array: Any) -> np.ndarray:
    """An array in contiguous host memory."""
    if isinstance(array, jax.Array) and any(d.platform != "cpu" for d in array.devices()):
        array = array.copy()  # JAX would keep the host copy for as long as the original lives.
    return np.asarray(array, order="C")


def _parse_entry(name: str, entry: Any, note: str | None, data_at: int, source: File) -> Tensor:
    def error(problem: str) -> ValueError:
        return ValueError(f"{source.label}: tensor {name!r} {problem}.")

    match entry:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [int(start), int(end)]} if (
            start >= 0 and all(type(size) is int and size >= 0 for size in shape)
        ):
            pass
        case _:
            raise error(f"has a malformed entry in the header: {reprlib.repr(entry)}")
    if code not in DTYPES:
        raise error(f"has the dtype {code!r}; the supported ones are {', '.join(DTYPES)}")
    if len(shape) > limits.TENSOR_RANK or math.prod(size or 1 for size in shape) >= 2**56:
        raise error(f"claims an impossible shape, {reprlib.repr(shape)}")
    tensor = Tensor(name, DTYPES[code], tuple(shape), note, data_at + start, source)
    if tensor.nbytes != end - start:
        raise error(f"is {code} {shape}, or {tensor.nbytes:,} bytes, but is given {end - start:,}")
    return tensor


def _allocate(size: int) -> np.ndarray:
    """Aligned bytes.

    Mapping a large buffer's pages in one call is twice as fast as faulting them in one by one, and
    the memory goes back to the system as soon as it is freed. NumPy would ask for huge pages, which
    a virtual machine can take several times longer to supply.
    """
    if sys.platform == "linux" and size >= _MAP_BYTES:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
        return np.frombuffer(pages, np.uint8)
    padded = np.empty(size + _ALIGNMENT, np.uint8)
    return padded[-padded.ctypes.data % _ALIGNMENT :][:size]
