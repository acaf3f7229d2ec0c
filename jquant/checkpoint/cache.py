"""The repack cache: one safetensors file of kernel-ready weights for each source.

An entry's name is ``<source's name>-<hash of the source>-<hash of its contents>.safetensors``. It
holds the quantized weights in the jquant format, and a checksum for each tensor. Dense tensors need
no repacking, so they are read from the source every time.
"""

import contextlib
import dataclasses
import hashlib
import json
import os
import pathlib
import re
import warnings
import zlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from jquant.array import QuantizedArray
from jquant.checkpoint import atomic, tensor_file
from jquant.formats import registry
from jquant.formats.base import CheckpointWarning
from jquant.formats.module import Module, join
from jquant.formats.native import FORMAT_VERSION, Native
from pallas_kernels import LAYOUT_VERSION

# Raise this when a format's decoder changes what it makes of a file.
_DECODERS_VERSION = 1
_BLOCK = 4096


class UnusableEntry(Exception):
    """The entry is absent, damaged or not what was asked for."""


def is_enabled() -> bool:
    return os.environ.get("JQUANT_NO_CACHE", "").lower() in ("", "0", "false", "no", "off")


def entry_path(identity: str, contents: Any) -> pathlib.Path:
    """The entry for the source `identity`, while its files and settings are `contents`."""
    from huggingface_hub import cached_assets_path, constants

    assets = os.environ.get("HF_ASSETS_CACHE") or constants.HF_ASSETS_CACHE
    try:
        folder = cached_assets_path("jquant", "repacked", "weights", assets_dir=assets)
    except (OSError, ValueError):  # It cannot be made. Writing the entry will say so.
        folder = pathlib.Path(assets, "jquant", "repacked", "weights")
    name = re.sub(r"[^A-Za-z0-9_]+", "_", identity.rpartition("/")[2])[:60]
    key = _digest([contents, LAYOUT_VERSION, FORMAT_VERSION, _DECODERS_VERSION])
    return folder / f"{name}-{_digest(identity)}-{key}.safetensors"


def read(
    path: pathlib.Path, names: Collection[str], doubts: dict[str, str]
) -> Iterator[tuple[str, QuantizedArray]]:
    """Yields the weights `names`, and adds the warnings of the load that wrote them to `doubts`."""
    native = Native.for_weights({}, None)
    try:
        with contextlib.closing(tensor_file.LocalBytes(path)) as file:
            header = tensor_file.read_header(file)
            metadata = dict(header.metadata)
            if metadata.pop("seal") != _digest([path.name, metadata]):
                raise ValueError("The metadata is damaged, or another entry's.")
            checksums = json.loads(metadata["checksums"])
            tensors = {name: _Checked(t, checksums[name]) for name, t in header.tensors.items()}
            modules = registry.group(tensors, native)
            for name in names:
                if not isinstance(module := modules[name], Module):
                    raise ValueError(f"{name} is not quantized.")
                yield name, native.decode(module)
            doubts.update(json.loads(metadata["doubts"]))
    except (OSError, ValueError, KeyError) as error:
        raise UnusableEntry from error


def write(
    path: pathlib.Path, weights: Mapping[str, QuantizedArray], doubts: Mapping[str, str]
) -> None:
    """Writes an entry and removes the source's others. A failure costs only a warning."""
    try:
        with atomic.scratch(path.parent) as folder:
            for stale in path.parent.glob(f"{path.name.rpartition('-')[0]}-*"):
                if stale != path:
                    stale.unlink(missing_ok=True)
            arrays, metadata = _contents(weights, doubts)
            metadata["seal"] = _digest([path.name, metadata])
            # There is no flush to disk: what a power cut damages, the checksums catch.
            tensor_file.write(folder / path.name, arrays, metadata)
            (folder / path.name).replace(path)
    except OSError as error:
        warnings.warn(
            f"The repacked weights could not be cached in {path.parent} ({error}), so the next "
            "load will repack them again. Set HF_ASSETS_CACHE to a writable folder, or "
            "JQUANT_NO_CACHE=1.",
            CheckpointWarning,
            stacklevel=2,
        )


def _contents(
    weights: Mapping[str, QuantizedArray], doubts: Mapping[str, str]
) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    native = Native.for_weights(weights, None)
    arrays, metadata = {}, {"doubts": json.dumps(doubts)}
    for name, w in weights.items():
        metadata |= native.notes(name, w)
        for part, array in native.encode(name, w).items():
            arrays[join(name, part)] = tensor_file.to_host(array)
    metadata["checksums"] = json.dumps({name: _checksum(a) for name, a in arrays.items()})
    return arrays, metadata


@dataclasses.dataclass(frozen=True)
class _Checked:
    """A stored tensor that checks its data as it is read."""

    tensor: tensor_file.Tensor
    checksum: int

    def __getattr__(self, name: str) -> Any:
        return getattr(self.tensor, name)

    def read(self) -> np.ndarray:
        array = self.tensor.read()
        if _checksum(array) != self.checksum:
            raise ValueError(f"{self.tensor.name} is damaged.")
        return array


def _checksum(array: np.ndarray) -> int:
    """A CRC of the sums of 4 KiB blocks: a CRC of every byte would take longer than reading it."""
    data = array.reshape(-1).view(np.uint8)
    whole = len(data) - len(data) % _BLOCK
    sums = data[:whole].view(np.uint64).reshape(-1, _BLOCK // 8).sum(axis=1)
    return zlib.crc32(data[whole:].data, zlib.crc32(sums.data))


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]
