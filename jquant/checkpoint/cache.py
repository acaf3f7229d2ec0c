"""The repack cache: one safetensors file of kernel-ready weights for each source.

An entry's name is ``<source's name>-<hash of the source>-<hash of its contents>.safetensors``. It
holds the quantized weights in the jquant format, and a checksum for each tensor. Dense tensors need
no repacking, so they are read from the source every time.
"""

import dataclasses
import hashlib
import io
import json
import os
import pathlib
import re
import warnings
import zlib
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from huggingface_hub import constants

from jquant.array import QuantizedArray
from jquant.checkpoint import atomic, tensor_file
from jquant.formats import registry
from jquant.formats.base import CheckpointWarning
from jquant.formats.module import Module, join
from jquant.formats.native import FORMAT_VERSION, Native
from pallas_kernels import LAYOUT_VERSION

# Increase this whenever a format decodes the same file to other weights than before.
_DECODERS_VERSION = 3


class UnusableEntry(Exception):
    """The entry is absent, damaged or not what was asked for."""


def is_enabled() -> bool:
    return os.environ.get("JQUANT_NO_CACHE", "").lower() in ("", "0", "false", "no", "off")


def entry_path(identity: str, contents: Any) -> pathlib.Path:
    """The entry for the source `identity`, while its files and settings are `contents`."""
    assets = os.environ.get("HF_ASSETS_CACHE") or constants.HF_ASSETS_CACHE
    folder = pathlib.Path(os.path.realpath(os.path.expanduser(assets)), "jquant/repacked/weights")
    name = re.sub(r"[^A-Za-z0-9_]+", "_", identity.rpartition("/")[2])[:60]
    key = _digest([contents, LAYOUT_VERSION, FORMAT_VERSION, _DECODERS_VERSION])
    return folder / f"{name}-{_digest(identity)}-{key}.safetensors"


def read(
    path: pathlib.Path, names: Collection[str], messages: dict[str, str]
) -> Iterator[tuple[str, QuantizedArray]]:
    """Yields the weights `names`. Adds the warnings that repacking them gave to `messages`.

    The checksums are compared last, so the weights may be used only once the iterator has ended.
    """
    native = Native.for_weights({}, None)
    try:
        with io.FileIO(path) as stream, ThreadPoolExecutor(1) as pool:
            header = tensor_file.read_header(stream, str(path))
            metadata = dict(header.metadata)
            if metadata.pop("digest") != _digest([path.name, metadata]):
                raise ValueError("The metadata is damaged, or belongs to another entry.")
            stored = json.loads(metadata["checksums"])
            computed: dict[str, Future[int]] = {}
            tensors = {name: _Checked(t, pool, computed) for name, t in header.tensors.items()}
            modules = registry.group(tensors, native)
            if not all(name in modules for name in names):
                raise ValueError("An earlier load read only some of the weights.")
            for name in names:
                if not isinstance(module := modules[name], Module):
                    raise ValueError(f"{name} is not quantized.")
                yield name, native.decode(module)
            if any(checksum.result() != stored[name] for name, checksum in computed.items()):
                raise ValueError("The data is damaged.")
            messages.update(json.loads(metadata["warnings"]))
    except (OSError, ValueError, KeyError) as error:
        raise UnusableEntry from error


def write(
    path: pathlib.Path, weights: Mapping[str, QuantizedArray], messages: Mapping[str, str]
) -> None:
    """Writes an entry and removes the source's others. A failure costs only a warning."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic.scratch(path.parent) as folder:
            for stale in path.parent.glob(f"{path.name.rpartition('-')[0]}-*"):
                if stale != path:
                    stale.unlink(missing_ok=True)
            arrays, metadata = _contents(weights, messages)
            metadata["digest"] = _digest([path.name, metadata])
            # The file is not flushed to disk: if a power cut damages it, its checksums fail.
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
    weights: Mapping[str, QuantizedArray], messages: Mapping[str, str]
) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    native = Native.for_weights(weights, None)
    arrays, metadata = {}, {"warnings": json.dumps(messages)}
    for name, w in weights.items():
        metadata |= native.notes(name, w)
        for part, array in native.encode(name, w).items():
            arrays[join(name, part)] = tensor_file.to_host(array)
    metadata["checksums"] = json.dumps({name: zlib.crc32(a.data) for name, a in arrays.items()})
    return arrays, metadata


@dataclasses.dataclass(frozen=True)
class _Checked:
    """A stored tensor whose checksum is computed in another thread while the next one is read."""

    tensor: tensor_file.Tensor
    pool: ThreadPoolExecutor
    checksums: dict[str, Future[int]]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.tensor, name)

    def read(self) -> np.ndarray:
        array = self.tensor.read()
        self.checksums[self.tensor.name] = self.pool.submit(zlib.crc32, array.data)
        return array


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]
