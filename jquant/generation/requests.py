"""Turns the arguments of `generate` into one checked `Request` for each prompt."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jquant import sampling
from jquant.models.spec import ModelSpec
from jquant.text.assets import Assets
from jquant.text.generation_config import SETTINGS, sampling_settings
from pallas_kernels import is_integer


@dataclasses.dataclass(frozen=True)
class Request:
    """One prompt and all that decides its continuation.

    Attributes:
        is_text: Whether the prompt was text, and so the answer is.
        max_new_tokens: As asked, but no more than the context has room for.
        cut_short: Whether the context limit lowered `max_new_tokens`.
    """

    ids: list[int]
    is_text: bool
    max_new_tokens: int
    cut_short: bool
    stop_ids: frozenset[int]
    stop_strings: tuple[str, ...]
    settings: dict[str, float]
    key: jax.Array


def is_batch(prompts: Any) -> bool:
    """Whether `prompts` is a list of prompts, rather than a text, ids or a conversation."""
    if isinstance(prompts, list | tuple) and not prompts:
        return True
    if isinstance(prompts, np.ndarray | jax.Array) and prompts.ndim > 1:
        return True
    return _is_list(prompts) and any(isinstance(p, str) or _is_list(p) for p in prompts[:1])


def make_requests(
    prompts: Any,
    config: ModelSpec,
    assets: Assets,
    max_new_tokens: Any,
    seed: Any,
    chat: bool | None,
    stop: Any,
    settings: Mapping[str, Any],
) -> list[Request]:
    """Checks everything before any work is done. See `LanguageModel.generate`."""
    if isinstance(prompts, jax.Array):
        prompts = np.asarray(prompts)
    batched = is_batch(prompts)
    prompts = list(prompts) if batched else [prompts]
    if not prompts:
        return []
    count, requests = len(prompts), []
    lengths = _per_request("max_new_tokens", max_new_tokens, count)
    keys, stops = _keys(seed, count), _stops_per_request(stop, count)
    chosen = _settings_per_request(settings, assets.generation_config, count)
    for i, prompt in enumerate(prompts):
        name = f"Prompt {i}" if batched else "The prompt"
        ids = _encode(prompt, name, assets, chat)
        _check_ids(ids, name, config)
        wanted, room = check_max_new_tokens(lengths[i]), config.context_limit - len(ids)
        stop_ids, stop_strings = _split_stops(stops[i], assets, config)
        request = Request(
            ids=ids,
            is_text=isinstance(prompt, str) or _is_conversation(prompt),
            max_new_tokens=min(wanted, room),
            cut_short=wanted > room,
            stop_ids=stop_ids,
            stop_strings=stop_strings,
            settings=chosen[i],
            key=keys[i],
        )
        requests.append(request)
    return requests


def check_max_new_tokens(value: Any) -> int:
    if not is_integer(value) or value < 0:
        raise ValueError(f"max_new_tokens must be an integer, 0 or more; got {value!r}.")
    return int(value)


def _encode(prompt: Any, name: str, assets: Assets, chat: bool | None) -> list[int]:
    if chat not in (None, True, False):
        raise TypeError(f"chat must be None, True or False; got {chat!r}.")
    if not isinstance(prompt, str) and not _is_list(prompt):
        raise TypeError(
            f"{name} must be a string, a list of token ids or a list of messages; "
            f"got {type(prompt).__name__}."
        )
    if len(prompt) == 0:
        raise ValueError(f"{name} is empty: give at least one character or token.")
    if isinstance(prompt, str):
        if not (chat or (chat is None and assets.tokenizer.chat_templates)):
            return assets.tokenizer.encode(prompt)
        prompt = [{"role": "user", "content": prompt}]
    if _is_conversation(prompt):
        if chat is False:
            raise ValueError(f"{name} is a list of messages, which chat=False cannot render.")
        text = assets.tokenizer.apply_chat_template(prompt)
        return assets.tokenizer.encode(text, add_special_tokens=False)
    if chat:
        raise ValueError(f"{name} is token ids, but chat=True applies a template to text.")
    ids = list(_to_python(prompt))
    if set(map(type, ids)) == {int}:  # The checks below would take milliseconds on a long prompt.
        return ids
    ids = [_to_python(i) for i in ids]
    if wrong := [i for i in ids if not is_integer(i)]:
        raise TypeError(f"{name} must hold integer token ids; got {wrong[0]!r}.")
    return ids


def _check_ids(ids: list[int], name: str, config: ModelSpec) -> None:
    if not ids:
        raise ValueError(f"{name} is empty once tokenized: give at least one token.")
    if len(ids) >= config.context_limit:
        raise ValueError(
            f"{name} has {len(ids)} tokens, but the model's context limit is "
            f"{config.context_limit} (from max_position_embeddings), new tokens included. "
            "Shorten it."
        )
    _check_in_vocabulary(ids, name, config)


def _check_in_vocabulary(ids: list[int], name: str, config: ModelSpec) -> None:
    if wrong := [i for i in ids if not 0 <= i < config.vocab_size]:
        raise ValueError(
            f"{name} holds token id {wrong[0]}, outside the vocabulary of {config.vocab_size}."
        )


def _settings_per_request(
    given: Mapping[str, Any], stored: Mapping[str, Any], count: int
) -> list[dict[str, float]]:
    if unknown := sorted(given.keys() - SETTINGS.keys()):
        raise TypeError(
            f"Unknown setting {unknown[0]!r}; the sampling settings are {', '.join(SETTINGS)}."
        )
    columns = {name: _per_request(name, value, count) for name, value in given.items()}
    rows = []
    for i in range(count):
        asked = {name: column[i] for name, column in columns.items() if column[i] is not None}
        row = sampling_settings(stored, asked)
        sampling.check_settings(**row)
        rows.append(row)
    return rows


def _keys(seed: Any, count: int) -> list[jax.Array]:
    """A key for each request. With a shared seed, the first request draws as it would alone."""
    keys = sampling.key(seed)
    if keys.ndim == 0:
        return [keys] + [jax.random.fold_in(keys, i) for i in range(1, count)]
    if keys.shape != (count,):
        raise _not_per_request("seed", list(keys.shape), count)
    return list(keys)


def _stops_per_request(stop: Any, count: int) -> list[Any]:
    """A flat list is for every request; a list of lists has an entry for each."""
    stop = list(stop) if isinstance(stop, set | frozenset) else _to_python(stop)
    if not _is_list(stop) or not any(entry is None or _is_list(entry) for entry in stop):
        return [stop] * count
    if len(stop) != count:
        raise _not_per_request("stop", [len(stop)], count)
    return list(stop)


def _split_stops(
    stop: Any, assets: Assets, config: ModelSpec
) -> tuple[frozenset[int], tuple[str, ...]]:
    """Ids replace the model's own stop tokens, strings add to them, and ``[]`` removes them."""
    if stop is None:
        return assets.stop_ids, ()
    entries = [_to_python(entry) for entry in (stop if _is_list(stop) else [stop])]
    if wrong := [e for e in entries if not (is_integer(e) or (isinstance(e, str) and e))]:
        raise ValueError(f"stop takes token ids and strings that are not empty; got {wrong[0]!r}.")
    ids = [entry for entry in entries if not isinstance(entry, str)]
    _check_in_vocabulary(ids, "stop", config)
    strings = tuple(entry for entry in entries if isinstance(entry, str))
    if strings:
        _ = assets.tokenizer  # Stop strings need it, so a missing one is reported before any work.
    return assets.stop_ids if strings and not ids else frozenset(ids), strings


def _per_request(name: str, value: Any, count: int) -> list[Any]:
    value = _to_python(value)
    if not _is_list(value):
        return [value] * count
    if len(value) != count or any(map(_is_list, value)):
        raise _not_per_request(name, list(np.shape(np.asarray(value, object))), count)
    return [_to_python(entry) for entry in value]


def _not_per_request(name: str, shape: list[int], count: int) -> ValueError:
    return ValueError(
        f"{name} must be one value, or one for each of the {count} prompts; got shape {shape}."
    )


def _to_python(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic | jax.Array) else value


def _is_list(value: Any) -> bool:
    if isinstance(value, np.ndarray | jax.Array):
        return jnp.ndim(value) > 0
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)


def _is_conversation(prompt: Any) -> bool:
    return all(isinstance(message, Mapping) for message in prompt)
