"""Which of a folder's files a save may replace.

It replaces the checkpoint that the folder loads as: its weights, config, settings and companion
files. If the folder loads as none, it replaces only what was saved there ahead of the new weights.
Every other file must keep its contents and its meaning, or the save is refused.
"""

import contextlib
import dataclasses
import functools
import pathlib
import re
from collections.abc import Collection, Mapping
from typing import Any

from jquant.checkpoint import discovery, limits, names
from jquant.checkpoint.names import CONFIG, INDEX, MODELOPT_SETTINGS, SETTINGS_FILES, WEIGHTS
from jquant.checkpoint.source import Folder
from jquant.formats import registry
from jquant.formats.messages import listed
from jquant.formats.settings import Settings

# The last is AutoRound's spare copy.
_SETTINGS = (*SETTINGS_FILES, MODELOPT_SETTINGS, "quantization_config.json")
_TOKENIZER = "tokenizer.json"


@dataclasses.dataclass(frozen=True)
class Incoming:
    """A checkpoint that is about to be saved.

    Attributes:
        config: The config that it brings; empty if it takes the folder's.
        files: The small files that will be written.
        settings: Its quantization settings; empty if it is dense, None if they are not known yet.
    """

    config: Mapping[str, Any]
    files: Mapping[str, bytes]
    settings: Settings | None


def replaced_files(folder: pathlib.Path, new: Incoming, written: Collection[str] = ()) -> set[str]:
    """The files in `folder` that must not outlive the save of `new`. The caller locks the folder.

    `written` names all of the new files, once their number is known.

    Raises:
        ValueError: If the save would harm another file. The message names it.
    """
    old = _Existing(folder, new)
    harmed: dict[str, list[str]] = {}
    for name in sorted(old.present - old.weights):
        if harm := old.harm_to(name, written):
            harmed.setdefault(harm, []).append(name)
    if harmed:
        harms = "; ".join(f"{listed(files)} {harm}" for harm, files in harmed.items())
        raise ValueError(
            f"Cannot save to {folder}: {harms}. A save replaces only the checkpoint that the "
            "folder loads as. Choose another folder, or move the files named here out of it."
        )
    return old.weights | old.companions() | old.present.intersection(_SETTINGS)


class _Existing:
    """What a folder holds, judged against the checkpoint that is coming. It may be damaged."""

    def __init__(self, folder: pathlib.Path, new: Incoming) -> None:
        self._source, self._new = Folder(folder), new
        self.present = set(self._source.names)
        self._config = self._json(CONFIG)
        self._settings: Settings = {}
        with contextlib.suppress(OSError, ValueError):
            found = discovery.find_settings(self._config, discovery.read_configs(self._source))
            discovery.expected_names(found[1] if found else {})  # Raises if they are malformed.
            self._settings = found[1] if found else {}
        self.weights = self._find_weights()

    def _find_weights(self) -> set[str]:
        """The files that `jquant.load` would read, and any index that leads to no other file."""
        expected = [n for n in discovery.expected_names(self._settings) if n in self.present]
        if expected:
            loaded = {expected[0], *self._shards(expected[0])}
            return loaded | {n for n in expected if n.endswith(INDEX) and self._shards(n) <= loaded}
        # A load also takes a lone file of any name, but only settings show that it is a model.
        with contextlib.suppress(OSError, ValueError):
            files = discovery.find_weights(self._source, self._settings)
            if self._settings and any(map(self._is_quantized, files.shards)):
                return self.present.intersection(files.names)
        return set()

    def _shards(self, index: str) -> set[str]:
        if not index.endswith(INDEX):
            return set()
        try:
            return self.present.intersection(discovery.read_index(self._source, index).values())
        except (OSError, ValueError):
            usual = re.compile(rf"{re.escape(index.removesuffix(INDEX))}-\d+-of-\d+\.safetensors")
            return set(filter(usual.fullmatch, self.present))

    def companions(self) -> set[str]:
        """The old checkpoint's companion files, less those that the new one relies on."""
        old, new = set(filter(names.is_companion, self.present)), self._new
        if not self.weights:
            return set()
        if any(name.startswith("tokenizer") for name in new.files):
            return old
        if not new.config:
            return set()
        # When a model is saved again, a tokenizer that was saved apart from it stays.
        others = (name for name in old if not names.is_tokenizer_file(name))
        return set() if self._has_same_config() and all(map(self._is_same, others)) else old

    def harm_to(self, name: str, written: Collection[str]) -> str | None:
        """What the save would do to a file that is not one of the old checkpoint's weights."""
        new = self._new
        if name.endswith((WEIGHTS, INDEX, *names.OTHER_WEIGHTS)) and name not in new.files:
            return self._harm_to_weights(name, written)
        in_use = name in new.files or name in _SETTINGS or names.is_companion(name)
        if self.weights or not in_use or self._is_same(name) or self._was_saved_ahead(name):
            return None
        if name in new.files or name in _SETTINGS:
            return "would be overwritten"
        return "would be taken for part of the model"

    def _harm_to_weights(self, name: str, written: Collection[str]) -> str | None:
        new = self._new
        if name in written or name in discovery.expected_names(new.settings or {}):
            return "would be overwritten, or be taken for the new weights"
        if name.startswith(names.NEVER_THE_MODEL):
            return None
        if name.endswith(WEIGHTS) and new.settings != self._settings and self._is_quantized(name):
            return "would be read with other quantization settings"
        is_model = name.endswith(WEIGHTS) or "model" in name or self._settings
        if is_model and not self.weights and CONFIG in self.present and CONFIG in new.files:
            return f"would lose its {CONFIG}"
        return None

    def _was_saved_ahead(self, name: str) -> bool:
        """Whether a small file, in a folder with no weights, belongs to the incoming model."""
        new = self._new
        if name in _SETTINGS:
            return bool(self._json(name).keys() & {"quant_method", "bits", "w_bit", "quantization"})
        if not new.config and (name == CONFIG or name not in new.files):
            return True  # Weights that bring no config take what the folder has.
        if name == CONFIG:
            kind = self._config.get("model_type")
            return self._has_same_config() or bool(kind and kind == new.config.get("model_type"))
        if names.is_tokenizer_file(name):
            # Many programs write a vocab.txt, but of the tokenizers only WordPiece has one.
            kind = self._tokenizer_kind
            return kind is not None and (name != "vocab.txt" or kind in ("WordPiece", "unknown"))
        return names.is_companion(name) and (
            bool(self._json(name).keys() & {"transformers_version", "eos_token_id"})
            or (CONFIG in self.present and self._was_saved_ahead(CONFIG))
        )

    @functools.cached_property
    def _tokenizer_kind(self) -> str | None:
        """The algorithm of the folder's tokenizer; None if it has none, or another model's."""
        if _TOKENIZER not in self.present:
            return "unknown" if "tokenizer_class" in self._json("tokenizer_config.json") else None
        model = self._json(_TOKENIZER).get("model")
        if not isinstance(model, dict):
            return "unknown" if self._is_same(_TOKENIZER) else None
        if _TOKENIZER in self._new.files:
            theirs = limits.parse_object(_TOKENIZER, self._new.files[_TOKENIZER]).get("model")
            if not isinstance(theirs, dict) or theirs.get("vocab") != model.get("vocab"):
                return None
        return str(model.get("type", "unknown"))

    def _has_same_config(self) -> bool:
        ours, theirs = map(discovery.without_settings, (self._config, self._new.config))
        return bool(ours) and ours == theirs

    def _is_same(self, name: str) -> bool:
        with contextlib.suppress(OSError, ValueError):
            return self._source.read(name, limits.COMPANION_BYTES) == self._new.files.get(name)
        return False

    def _is_quantized(self, name: str) -> bool:
        with contextlib.suppress(OSError, ValueError), contextlib.ExitStack() as stack:
            tensors = self._source.header(name, stack).tensors
            return any(registry.is_reserved(key, t, None) for key, t in tensors.items())
        return False

    def _json(self, name: str) -> dict[str, Any]:
        """The object in a file; empty if it is absent or damaged."""
        with contextlib.suppress(OSError, ValueError):
            return limits.parse_object(name, self._source.read(name, limits.COMPANION_BYTES))
        return {}
