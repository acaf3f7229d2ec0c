"""Loading a checkpoint, whole or a tensor at a time."""

import contextlib
import dataclasses
import functools
import hashlib
import pathlib
import types
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import jax
import numpy as np

from jquant.array import QuantizedArray
from jquant.checkpoint import cache as repack_cache
from jquant.checkpoint import discovery, limits, progress, tensor_file
from jquant.checkpoint.container import Checkpoint
from jquant.checkpoint.discovery import WeightFiles
from jquant.checkpoint.hub import Repository
from jquant.checkpoint.names import CONFIG, MODELOPT_SETTINGS, is_companion
from jquant.checkpoint.placement import Placement, Shardings
from jquant.checkpoint.read_ahead import loads_onto_gpu, read_ahead
from jquant.checkpoint.source import Source, SourceLike, local_path, open_local
from jquant.formats import fused, registry, unsupported
from jquant.formats.base import CheckpointWarning, Format
from jquant.formats.messages import printable
from jquant.formats.modelopt import ModelOpt
from jquant.formats.module import Module, StoredTensor
from jquant.formats.native import Native

Weight = QuantizedArray | jax.Array
Place = Callable[[str, Any], Any]  # Takes a tensor, with its name, to its devices.
Keep = Callable[[str], bool] | None  # Whether to read the tensor of this name; None for all.


def load(
    source: SourceLike,
    *,
    revision: str | None = None,
    cache: bool = True,
    mesh: jax.sharding.Mesh | None = None,
    shardings: Shardings | None = None,
) -> Checkpoint:
    """Loads a dense or quantized safetensors checkpoint.

    Args:
        source: A Hub id, a folder or a ``.safetensors`` file.
        revision: A branch, tag or commit of a Hub repository.
        cache: Whether to keep the repacked weights, at `cache_path`, and use them next time.
        mesh: Spreads each tensor as it is read. A matrix's outputs are split over the axis
            ``"model"``, or else the last, if they divide, and a quantized stack's experts or else
            its outputs; other tensors go whole to every device.
        shardings: Overrides that. A mapping from names, or patterns such as ``"*.up_proj.weight"``,
            to shardings; or a function of a name and a shape that gives one, or None. With `mesh`,
            a PartitionSpec will do.

    Returns:
        The tensors by PyTorch name, with each quantized module under ``"<path>.weight"``, and
        fused experts as one stack ``[experts, out, in]`` under their dense tensor's name.
    """
    placement = Placement(mesh, shardings)
    while True:
        with contextlib.suppress(_Replaced):  # A save has just finished: read what it wrote.
            checkpoint = Reader(source, revision=revision).load(cache, placement)
            placement.check_names(checkpoint)
            return checkpoint


def cache_path(source: SourceLike, *, revision: str | None = None) -> pathlib.Path:
    """The file that holds the repacked weights of `source` as it is now, once it has been loaded.

    No weights are read or downloaded. Dense checkpoints and the jquant format need no repacking, so
    their file never comes to exist.
    """
    return Reader(source, revision=revision).cache_path()


def as_stored(name: str, tensor: Any) -> Any:
    """The `Place` that leaves a dense tensor on the host, where JAX cannot narrow 64-bit types."""
    return tensor


_on_default_device = Placement()


class _Replaced(OSError):
    """The checkpoint was saved over after a `Reader` had read its settings."""


@dataclasses.dataclass(frozen=True)
class Contents:
    """A checkpoint's open files.

    Attributes:
        format: None if the checkpoint has no quantization settings.
        entries: Its quantized modules and dense tensors, checked but not read.
        files: The safetensors files.
        cache_path: Its entry in the repack cache; None if there is nothing to repack.
        damage: Which file is truncated, if only the headers were asked for.
    """

    format: Format | None
    entries: dict[str, Module | StoredTensor]
    files: WeightFiles
    cache_path: pathlib.Path | None
    damage: str | None

    def only(self, keep: Keep) -> Self:
        entries = {name: e for name, e in self.entries.items() if keep is None or keep(name)}
        return dataclasses.replace(self, entries=entries)


class Reader:
    """A checkpoint whose settings have been read and checked, and whose weights have not.

    Attributes:
        source: Where its files are.
        config: ``config.json``; empty if there is none.
        format: The format that the settings describe; None if there are no settings.
    """

    def __init__(self, source: SourceLike, *, revision: str | None = None) -> None:
        self.source = open_source(source, revision)
        with self.source.read_lock():
            discovery.refuse_gguf(self.source)
            self._configs = discovery.read_configs(self.source)
        parsed = {
            name: limits.parse_object(self.source.describe(name), content)
            for name, content in self._configs.items()
        }
        self.config: dict[str, Any] = parsed.get(CONFIG, {})
        self.format: Format | None = None
        file = CONFIG
        try:
            if found := discovery.find_settings(self.config, self._configs):
                file, settings = found
                self.format = registry.identify(settings)
                self.format.vocab_size = _vocab_size(self.config)
                discovery.expected_names(settings)  # Raises now, so that the file is named.
            # The copies of the settings may differ, and some tools read only one of these.
            file = MODELOPT_SETTINGS
            if isinstance(self.format, ModelOpt):
                registry.identify(discovery.modelopt_settings(self._configs) or settings)
            file = CONFIG
            unsupported.check(discovery.embedded_settings(self.config))
            unsupported.check({"spinquant_config": self.config.get("spinquant_config")})
        except ValueError as error:
            raise ValueError(f"{self.source.describe(file)}: {error}") from None

    @functools.cached_property
    def files(self) -> Mapping[str, bytes]:
        """The companion files: the tokenizer's, and so on."""
        with self.source.read_lock():
            files = discovery.read_companions(self.source)
        settings = {name: content for name, content in self._configs.items() if name != CONFIG}
        return types.MappingProxyType(files | settings)

    def cache_path(self) -> pathlib.Path:
        with self.source.read_lock():
            return self._cache_path(self._find_weights())

    def local_files(self) -> list[pathlib.Path]:
        """The checkpoint's files that are on this machine. No weights are downloaded."""
        with self.source.read_lock():
            names = [*self._configs, *filter(is_companion, self.source.names)]
            return list(filter(None, map(self.source.local, names + self._find_weights().names)))

    def tensors(self, *, keep: Keep = None) -> Iterator[tuple[str, Weight]]:
        """Reads the tensors one at a time, and holds none of them. The cache is not used.

        Those whose names `keep` rejects are not read.
        """
        with self.open() as everything:
            contents = everything.only(keep)
            _check_integers_fit(contents.entries)
            yield from _read_entries(contents, contents.entries, _on_default_device)
            _warn(contents.format.warnings if contents.format else {})

    def load(
        self, cache: bool = True, place: Place = _on_default_device, *, keep: Keep = None
    ) -> Checkpoint:
        """Reads every tensor, or those whose names `keep` accepts.

        Under `as_stored`, the dense ones stay NumPy arrays. The cache holds the weights that were
        read: a load that needs others too repacks them all, and replaces the entry.
        """
        repacked: dict[str, QuantizedArray] = {}

        def record_and_place(name: str, value: Any) -> Any:
            placed = place(name, value)
            if entry and isinstance(value, QuantizedArray):
                # Cache a host copy: gathering a sharded weight later would involve every host.
                repacked[name] = value if placed is value else jax.tree.map(np.array, value)
            return placed

        with contextlib.ExitStack() as stack:
            with self.source.read_lock():
                contents, files = stack.enter_context(self.open()).only(keep), self.files
            # A GPU repacks as fast as the cache could be read, and writing it takes seconds.
            uses_cache = cache and repack_cache.is_enabled() and not loads_onto_gpu()
            entry = contents.cache_path if uses_cache else None
            messages = contents.format.warnings if contents.format else {}
            cached = _read_cached(entry, contents, messages, place) if entry else {}
            rest = {name: e for name, e in contents.entries.items() if name not in cached}
            if place is not as_stored:
                _check_integers_fit(rest)
            tensors = cached | dict(_read_entries(contents, rest, record_and_place))
        if entry and repacked and self._is_current(entry):
            repack_cache.write(entry, repacked, messages)
        _warn(messages)
        return Checkpoint(tensors, self.config, files)

    @contextlib.contextmanager
    def open(self, headers_only: bool = False) -> Iterator[Contents]:
        """Opens the weights and checks their headers. With `headers_only`, none is downloaded."""
        with contextlib.ExitStack() as stack:
            with self.source.read_lock():
                if discovery.read_configs(self.source) != self._configs:
                    raise _Replaced(f"{self.source.label} changed while it was read: try again.")
                files = self._find_weights()
                repacks = not isinstance(self.format, Native | None)
                entry = self._cache_path(files) if repacks else None
                header = self.source.peek if headers_only else self.source.header
                headers = {name: header(name, stack) for name in files.shards}
            tensors = self._merge(files, headers)
            damage = next(filter(None, (tensor.truncation() for tensor in tensors.values())), None)
            if damage and not headers_only:
                raise ValueError(damage)
            format = self.format or _format_in_header(headers[files.shards[0]])
            entries = registry.group(tensors, format)
            quantized = any(isinstance(value, Module) for value in entries.values())
            if files.guessed and format and not quantized:
                raise FileNotFoundError(
                    f"{self.source.label} has no model.safetensors, and "
                    f"{printable(files.shards[0])} holds no {format.name} weights."
                )
            yield Contents(format, entries, files, entry if quantized else None, damage)

    def _find_weights(self) -> WeightFiles:
        return discovery.find_weights(self.source, self.format.settings if self.format else {})

    def _cache_path(self, files: WeightFiles) -> pathlib.Path:
        configs = {name: hashlib.sha256(text).hexdigest() for name, text in self._configs.items()}
        contents = [files.names, self.source.version(files.names), configs]
        return repack_cache.entry_path(self.source.identity, contents)

    def _is_current(self, entry: pathlib.Path) -> bool:
        """Whether the files are still those that `entry` was named for."""
        try:
            return self.cache_path() == entry
        except (OSError, ValueError):
            return False

    def _merge(
        self, files: WeightFiles, headers: Mapping[str, tensor_file.Header]
    ) -> dict[str, tensor_file.Tensor]:
        """The tensors of all shards. Where two hold one name, the index decides."""
        tensors = {name: t for header in headers.values() for name, t in header.tensors.items()}
        for name, shard in files.weight_map.items():
            if name not in headers[shard].tensors:
                raise ValueError(
                    f"{self.source.describe(shard)}: tensor {name!r} is missing, though "
                    f"{printable(str(files.index))} puts it there."
                )
            tensors[name] = headers[shard].tensors[name]
        return tensors


def stored_bytes(entry: Module | StoredTensor) -> int:
    """The size of a module or tensor in its files."""
    return (
        sum(t.nbytes for t in entry.parts.values()) if isinstance(entry, Module) else entry.nbytes
    )


def open_source(source: SourceLike, revision: str | None) -> Source:
    """The files of a local path, or else of a Hub repository."""
    if not isinstance(revision, str | None):
        raise TypeError(f"revision must be a branch, tag or commit, as a string; got {revision!r}.")
    if (path := local_path(source)) is None:
        return Repository(str(source), revision)
    if revision is not None:
        raise ValueError(f"revision={revision!r} applies to a Hub id, but {path} is a local path.")
    return open_local(path)


def _format_in_header(header: tensor_file.Header) -> Format | None:
    """The format of a file that has no settings beside it: AutoGPTQ and jquant store a copy."""
    if any(name.endswith(Native.parts[0]) for name in header.tensors):
        return Native.for_weights({}, None)
    if "auto_gptq_version" not in header.metadata:
        return None
    ours = {key: value for key, value in header.metadata.items() if key.startswith("gptq_")}
    return registry.identify({key.removeprefix("gptq_"): value for key, value in ours.items()})


def _read_cached(
    entry: pathlib.Path, contents: Contents, messages: dict[str, str], place: Place
) -> dict[str, Weight]:
    """Every quantized weight, or none if the entry cannot be used."""
    sizes = {n: stored_bytes(e) for n, e in contents.entries.items() if isinstance(e, Module)}
    weights = {}
    try:
        with progress.bar("Loading repacked weights", sum(sizes.values())) as bar:
            for name, w in repack_cache.read(entry, sizes, messages):
                weights[name] = place(name, w)
                bar.update(sizes[name])
    except repack_cache.UnusableEntry:
        return {}
    return weights


def _read_entries(
    contents: Contents, entries: Mapping[str, Module | StoredTensor], place: Place
) -> Iterator[tuple[str, Weight]]:
    sizes = {name: stored_bytes(entry) for name, entry in entries.items()}
    values = read_ahead(lambda name: _read_entry(entries[name], contents.format), sizes)
    with progress.bar("Loading weights", sum(sizes.values())) as bar, contextlib.closing(values):
        for name, size in sizes.items():
            # Waiting keeps reads from running ahead of the device and piling up in memory.
            yield name, jax.block_until_ready(place(name, next(values)))
            bar.update(size)


def _read_entry(entry: Module | StoredTensor, format: Format | None) -> QuantizedArray | np.ndarray:
    if isinstance(entry, Module):
        assert format is not None
        return fused.decode(format, entry)
    return entry.read()


def _check_integers_fit(entries: Mapping[str, Module | StoredTensor]) -> None:
    """Refuses 64-bit integers that JAX would wrap around. Only those tensors are read."""
    for name, entry in entries.items():
        if isinstance(entry, Module) or entry.dtype.kind not in "iu":
            continue
        narrowed = jax.dtypes.canonicalize_dtype(entry.dtype)
        if narrowed != entry.dtype and ((array := entry.read()).astype(narrowed) != array).any():
            raise ValueError(
                f"{entry.file}: tensor {name!r} has values that do not fit {narrowed}. Set "
                "JAX_ENABLE_X64=1 to load it."
            )


def _vocab_size(config: Mapping[str, Any]) -> int | None:
    text = config.get("text_config")
    size = config.get("vocab_size", text.get("vocab_size") if isinstance(text, dict) else None)
    return size if type(size) is int else None


def _warn(messages: Mapping[str, str]) -> None:
    for message in messages.values():
        warnings.warn(message, CheckpointWarning, stacklevel=4)
