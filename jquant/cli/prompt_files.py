"""The files of `jquant generate --prompts`: requests in, and results out, as JSON Lines."""

import contextlib
import hashlib
import json
import os
import pathlib
import re
import reprlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax

from jquant import sampling
from jquant.checkpoint import atomic
from jquant.generation import seeds
from jquant.generation.answers import Completion
from jquant.generation.prompts import named
from jquant.text.corpus import read_json_lines
from jquant.text.generation_config import PENALTIES, SETTINGS

Record = dict[str, Any]

_LISTS = ("stop", "tools")
_OWN_SETTINGS = (
    *("max_new_tokens", "seed", "logit_bias", "chat_template_kwargs"),
    *(*_LISTS, *SETTINGS, *PENALTIES),
)
_PROMPT_FIELDS = ("prompt", "messages")


def read_requests(path: str) -> list[Record]:
    """Each request as an object with a prompt."""
    values = read_json_lines(path)
    if values and all(place.startswith("item") and type(v) is int for place, v in values):
        values = [("line 1", [value for _, value in values])]  # The only line holds token ids.
    if not values:
        raise ValueError(f"{path} holds no prompts.")
    records = [value if isinstance(value, dict) else {"prompt": value} for _, value in values]
    for (place, _), record in zip(values, records, strict=True):
        given = [record[name] for name in _PROMPT_FIELDS if record.get(name) is not None]
        if len(given) != 1 or not isinstance(given[0], str | list):
            raise ValueError(
                f'{path}, {place}: expected text, a list, or an object with either "prompt" or '
                f'"messages"; got {reprlib.repr(record)}.'
            )
    fields = {name for record in records for name in record}
    if others := sorted(fields - {*_OWN_SETTINGS, *_PROMPT_FIELDS, "id"}):
        message = f"These fields of {path} are no settings, and are not read: {', '.join(others)}."
        warnings.warn(message, stacklevel=2)
    return records


def arguments(records: Sequence[Record], flags: Mapping[str, Any]) -> tuple[list[Any], Record]:
    """The prompts and settings for `LanguageModel.complete`. A record's own win over `flags`."""
    settings = dict(flags)
    for name in _OWN_SETTINGS:
        if all(record.get(name) is None for record in records):
            continue
        own = [record.get(name) for record in records]
        if name == "seed":
            settings[name] = _keys(own, flags["seed"])
            continue
        if name in _LISTS:
            own = [v if v is None or isinstance(v, list) else [v] for v in own]
        settings[name] = [flags.get(name) if value is None else value for value in own]
    prompts = [r["messages"] if r.get("prompt") is None else r["prompt"] for r in records]
    return prompts, settings


def _keys(own: Sequence[Any], shared: int) -> jax.Array:
    """A prompt with no seed of its own draws as it would if no other had one."""
    keys = seeds.for_prompts(sampling.key(shared), len(own))
    for i, seed in enumerate(own):
        try:
            if isinstance(seed, list):
                raise TypeError(f"A seed must be an integer; got {seed!r}.")
            if seed is not None:
                [keys[i]] = seeds.for_prompts(sampling.key(seed), 1)
        except (ValueError, TypeError) as error:
            raise named(error, f"Prompt {i}") from None
    return seeds.on_device(keys)


class Results:
    """Where results go: to stdout, or to the end of a file that holds only this run's results.

    Each line has a digest of its request and of `run`, the flags that decide its text. By that, a
    file that an interrupted run left is told from any other.
    """

    def __init__(
        self, path: str | None, records: Sequence[Record], n: int, run: Mapping[str, Any]
    ) -> None:
        self._path = None if path is None else pathlib.Path(os.path.expanduser(path))
        self._records, self._n, self._run = records, n, run

    @contextlib.contextmanager
    def opened(self) -> Iterator[tuple[set[int], Callable[[int, Completion], None]]]:
        """Gives the requests that have a result already, and a function that adds one."""
        if (path := self._path) is None:
            yield set(), lambda *result: print(self._line(*result), flush=True)
            return
        with contextlib.ExitStack() as stack:
            file, done = stack.enter_context(path.open("ab")), set[int]()
            if path.is_file():  # Else a pipe or a terminal.
                stack.enter_context(atomic.locked(path))  # Waits for any other run on this file.
                done, size, lacks_newline = self._read(path)
                file.truncate(size)
                file.write(b"\n" * lacks_newline)

            def write(request: int, completion: Completion) -> None:
                file.write(self._line(request, completion).encode() + b"\n")
                file.flush()

            yield done, write

    def _line(self, request: int, completion: Completion) -> str:
        index, sample = divmod(request, self._n)
        record = self._records[index]
        labels = {"index": index, "sample": sample} | (
            {"id": record["id"]} if "id" in record else {}
        )
        return json.dumps(labels | completion._asdict() | {"digest": self._digest(index)})

    def _digest(self, index: int) -> str:
        facts = json.dumps([self._records[index], self._run], sort_keys=True)
        return hashlib.sha256(facts.encode()).hexdigest()[:16]

    def _read(self, path: pathlib.Path) -> tuple[set[int], int, bool]:
        """The requests that are done, the bytes of the whole lines, and if the last is unended."""
        done, size, lacks_newline = set(), 0, False
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if line.strip():
                    try:
                        result = json.loads(line)
                    except (ValueError, RecursionError):
                        if not line.endswith(b"\n") and _begins_a_result(line):
                            break
                        result = None
                    if not self._is_ours(result):
                        raise ValueError(
                            f"{path} exists, and its line {number} is not a result of these "
                            "prompts with these flags. It was left as it is: give another --out."
                        )
                    if result["sample"] < self._n:
                        done.add(result["index"] * self._n + result["sample"])
                size, lacks_newline = size + len(line), not line.endswith(b"\n")
        return done, size, lacks_newline

    def _is_ours(self, result: Any) -> bool:
        return (
            isinstance(result, dict)
            and all(
                type(result.get(key)) is int and result[key] >= 0 for key in ("index", "sample")
            )
            and result["index"] < len(self._records)
            and result.get("digest") == self._digest(result["index"])
        )


def _begins_a_result(line: bytes) -> bool:
    start = b'{"index": 0, "sample": 0, '
    return start.startswith(re.sub(rb"\d+", b"0", line[:100])[: len(start)])
