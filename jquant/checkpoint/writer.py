"""Saving a checkpoint."""

import json
import pathlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jquant.array import QuantizedArray
from jquant.checkpoint import atomic, discovery, limits, ownership, progress, tensor_file
from jquant.checkpoint.container import Checkpoint
from jquant.checkpoint.destination import check_destination
from jquant.checkpoint.discovery import SETTINGS_KEYS
from jquant.checkpoint.names import (
    CONFIG,
    INDEX,
    MODELOPT_SETTINGS,
    SETTINGS_FILES,
    TEMPLATES,
    WEIGHTS,
    is_plain,
)
from jquant.checkpoint.source import Folder, SourceLike
from jquant.formats import fused, registry
from jquant.formats import settings as read
from jquant.formats.base import Format, WritableFormat
from jquant.formats.native import Native

SHARD_BYTES = 5 * 10**9


class _Shard(NamedTuple):
    arrays: dict[str, Any]
    metadata: dict[str, str]


def save(
    checkpoint: Mapping[str, Any],
    folder: SourceLike,
    *,
    format: str = "jquant",
    max_shard_bytes: int = SHARD_BYTES,
) -> None:
    """Saves weights, with a `Checkpoint`'s config and companion files. No weight changes.

    The save is atomic: if it fails or is interrupted, `folder` holds the checkpoint that it held
    before, or the new one, whole. Files in `folder` that belong to neither are left alone.

    Args:
        checkpoint: A `Checkpoint`, or any mapping from names to arrays and `QuantizedArray`.
        folder: Where to save; it is created if need be.
        format: "jquant" (ready for the kernels), "gptq", "gptq_v2", "awq", "marlin",
            "compressed-tensors" or "mxfp4". The first holds every weight, compressed-tensors all
            but NF4, the last only gpt-oss's stacks, and the others only integer matrices.
        max_shard_bytes: The size past which the weights are split among several files.

    Raises:
        ValueError: If the format cannot hold the weights exactly, or the save would overwrite or
            change the meaning of a file that is no part of the checkpoint in `folder`.
    """
    path = check_destination(folder, format)
    if not isinstance(max_shard_bytes, int) or max_shard_bytes < 1:
        raise ValueError(f"max_shard_bytes must be a positive integer; got {max_shard_bytes!r}.")
    if not isinstance(checkpoint, Checkpoint):
        checkpoint = Checkpoint(checkpoint)
    _check_tensors(checkpoint)
    kind = registry.FORMATS[format.lower()]
    tensors = {name: kind.writable(name, value) for name, value in checkpoint.items()}
    tensors |= kind.copies(tensors, checkpoint.config)
    writer = _choose_writer(tensors, _origin(checkpoint), format)
    with atomic.locked(path, shared=True):
        files = _small_files(checkpoint, path, writer)
        new = ownership.Incoming(checkpoint.config, files, writer.settings if writer else {})
        if path.is_dir():  # Refuse before writing. The folder is checked again before it changes.
            ownership.replaced_files(path, new)
    with atomic.replacing(path, lambda names: ownership.replaced_files(path, new, names)) as staged:
        for name, content in files.items():
            (staged / name).parent.mkdir(exist_ok=True)
            (staged / name).write_bytes(content)
        _write_weights(staged, _shards(tensors, writer, max_shard_bytes))


def _check_tensors(tensors: Mapping[str, Any]) -> None:
    if not tensors:
        raise ValueError("There are no tensors to save.")
    for name, value in tensors.items():
        if not isinstance(value, QuantizedArray | jax.Array | np.ndarray | np.generic):
            raise TypeError(
                f"{name!r} must be an array or a QuantizedArray; got {type(value).__name__}."
            )
        if value.dtype not in tensor_file.DTYPES.values():
            raise TypeError(f"{name!r} has the dtype {value.dtype}, which cannot be saved.")
        if name == "__metadata__":
            raise ValueError(f"safetensors reserves the name {name!r}: rename that tensor.")


def _choose_writer(
    tensors: Mapping[str, Any], origin: Format | None, format: str
) -> WritableFormat | None:
    """The format with settings that fit the weights; None if all of them are dense."""
    kind = registry.FORMATS[format.lower()]
    dense = {name: t for name, t in tensors.items() if not isinstance(t, QuantizedArray)}
    if len(dense) < len(tensors):
        writer = kind.for_weights(tensors, origin)
    elif kind is Native:
        writer = None
    else:
        raise ValueError(
            f"No weight is quantized, so there is nothing to save as {format}. Quantize the "
            "weights first (`jquant quantize`), or save them as they are in the jquant format."
        )
    stacks = [name for name, value in tensors.items() if name not in dense and value.ndim > 2]
    in_stacks = fused.reserved(dense, stacks, writer) if writer else []
    for name in dense:
        if name in in_stacks or registry.is_reserved(name, tensors[name], writer):
            raise ValueError(
                f"The dense tensor {name!r} would be read back as part of a quantized module: "
                "rename it."
            )
        if problem := registry.why_not_dense(name, tensors[name], writer):
            raise ValueError(f"The dense tensor {name!r} could not be read back: it {problem}.")
    return writer


def _origin(checkpoint: Checkpoint) -> Format | None:
    """The format that the weights had before jquant held them, if the checkpoint says."""
    try:
        found = discovery.find_settings(checkpoint.config, checkpoint.files)
        origin = registry.identify(found[1]) if found else None
        if isinstance(origin, Native):
            earlier = read.table(origin.settings, "origin")
            return registry.identify(earlier) if earlier else None
    except ValueError:  # Settings that no longer describe anything are about to be replaced.
        return None
    return origin


def _existing_config(folder: pathlib.Path) -> dict[str, Any]:
    """The config in `folder`, which weights that bring none of their own must not wipe out."""
    if not folder.is_dir() or not (source := Folder(folder)).has(CONFIG):
        return {}
    return limits.parse_object(source.describe(CONFIG), source.read(CONFIG, limits.CONFIG_BYTES))


def _small_files(
    checkpoint: Checkpoint, folder: pathlib.Path, writer: Format | None
) -> dict[str, bytes]:
    outdated = CONFIG, *SETTINGS_FILES, MODELOPT_SETTINGS
    files = {name: text for name, text in checkpoint.files.items() if name not in outdated}
    for name in files:
        if not is_plain(name) or name.endswith((WEIGHTS, INDEX)) or name == TEMPLATES:
            raise ValueError(
                f"A companion file needs a plain name of its own, or {TEMPLATES}/NAME.jinja; got "
                f"{name!r}."
            )
    original = checkpoint.config or _existing_config(folder)
    config = discovery.without_settings(original)
    # Another program's config.json stays as it is: the settings have a file of their own.
    is_foreign = not checkpoint.config and config == original != {} and "model_type" not in config
    if writer is not None:
        config[SETTINGS_KEYS[0]] = writer.settings
        files[SETTINGS_FILES[0]] = _json(writer.settings)
    return files if is_foreign else files | {CONFIG: _json(config)}


def _shards(
    tensors: Mapping[str, Any], writer: WritableFormat | None, limit: int
) -> Iterator[_Shard]:
    """Encodes the tensors a shard at a time. A module is never split."""
    shard, size = _Shard({}, {"format": "pt"}), 0  # transformers requires this metadata.
    with progress.bar("Saving weights", sum(value.nbytes for value in tensors.values())) as bar:
        for name, value in tensors.items():
            arrays, notes = {name: value}, dict[str, str]()
            if writer is not None and isinstance(value, QuantizedArray):
                parts, notes = fused.encode(writer, name, value)
                arrays = {key: tensor_file.to_host(array) for key, array in parts.items()}
            added = sum(array.nbytes for array in arrays.values())
            if shard.arrays and size + added > limit:
                yield shard
                shard, size = _Shard({}, {"format": "pt"}), 0
            shard.arrays.update(arrays)
            shard.metadata.update(notes)
            size += added
            bar.update(value.nbytes)
        yield shard


def _write_weights(folder: pathlib.Path, shards: Iterator[_Shard]) -> None:
    names: list[list[str]] = []
    total = 0
    for arrays, metadata in shards:
        tensor_file.write(folder / f"{len(names)}{WEIGHTS}", arrays, metadata)
        names.append(list(arrays))
        total += sum(array.nbytes for array in arrays.values())
        arrays.clear()  # Frees the memory before the next shard is encoded.
    if len(names) == 1:
        (folder / f"0{WEIGHTS}").rename(folder / f"model{WEIGHTS}")
        return
    weight_map: dict[str, str] = {}
    for i, tensors in enumerate(names):
        shard = f"model-{i + 1:05}-of-{len(names):05}{WEIGHTS}"
        (folder / f"{i}{WEIGHTS}").rename(folder / shard)
        weight_map |= dict.fromkeys(tensors, shard)
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (folder / f"model{INDEX}").write_bytes(_json(index))


def _json(value: Any) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()
