"""What a model carries besides its weights."""

import contextlib
import copy
import functools
import json
from collections.abc import Mapping
from typing import Any

from jquant.checkpoint.limits import parse_object
from jquant.formats import settings as read
from jquant.text.generation_config import warn_of_unapplied
from jquant.text.tokenizer import Tokenizer


class Assets:
    """config.json and the checkpoint's small files. Hashable, so it can be static in a pytree."""

    def __init__(self, config: Mapping[str, Any], files: Mapping[str, bytes]) -> None:
        self.config = copy.deepcopy(dict(config))
        self.files = dict(files)
        self._identity = (
            json.dumps(self.config, sort_keys=True, default=str),
            frozenset(self.files.items()),
        )

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        if "tokenizer.json" not in self.files:
            raise ValueError(
                "This model has no tokenizer.json, so it cannot read or write text. Put that file "
                "beside its weights, or call generate from Python with token ids."
            )
        return Tokenizer(self.files, self.config)

    @functools.cached_property
    def has_tokenizer(self) -> bool:
        """Whether it has one that works. Prompts of token ids need none."""
        with contextlib.suppress(ValueError):
            return self.tokenizer is not None
        return False

    @functools.cached_property
    def generation_config(self) -> dict[str, Any]:
        """generation_config.json; older models keep those settings in config.json."""
        name = "generation_config.json"
        stored = parse_object(name, self.files[name]) if name in self.files else self.config
        warn_of_unapplied(name if name in self.files else "config.json", stored)
        return stored

    @functools.cached_property
    def stop_ids(self) -> frozenset[int]:
        """The tokens that end a text: the configs' and, as in vLLM, the tokenizer's."""
        stored = self.generation_config.get("eos_token_id")
        stored = self.config.get("eos_token_id") if stored is None else stored
        ids = [] if stored is None else stored if isinstance(stored, list) else [stored]
        if not all(isinstance(i, int) and not isinstance(i, bool) for i in ids):
            raise read.malformed("eos_token_id", "a token id or a list of them", stored)
        if self.has_tokenizer and self.tokenizer.eos_id is not None:
            return frozenset([*ids, self.tokenizer.eos_id])
        return frozenset(ids)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Assets) and self._identity == other._identity)

    def __hash__(self) -> int:
        return hash(self._identity)

    def __reduce__(self) -> tuple[Any, ...]:
        return Assets, (self.config, self.files)

    def __repr__(self) -> str:
        return f"Assets({sorted(self.files)})"
