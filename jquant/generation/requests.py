"""Turns the arguments of `generate` into checked `Request`s."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import numpy as np
from jax.tree_util import Partial

from jquant import sampling
from jquant.generation import seeds
from jquant.generation.prompts import (
    as_batch,
    check_in_vocabulary,
    encode,
    is_batch,
    is_list,
    named,
    to_python,
)
from jquant.models.spec import ModelSpec
from jquant.text import generation_config
from jquant.text.assets import Assets
from jquant.text.generation_config import PENALTIES, SETTINGS
from pallas_kernels import check_seed, is_integer, is_number

T = TypeVar("T")

_KNOWN = (*SETTINGS, "logit_bias", *PENALTIES, "logits_processor")
_FLOAT32 = np.finfo(np.float32)


@dataclasses.dataclass(frozen=True, slots=True)
class Request:
    """One prompt and all that decides one continuation of it.

    Attributes:
        is_text: Whether the prompt was text, and so the answer is.
        max_new_tokens: As asked, but no more than the context has room for.
        cut_short: Whether the context limit lowered `max_new_tokens`.
        settings: Those of `jquant.sample`, and the penalties.
        prompt: The index of the prompt, which its samples share.
    """

    ids: list[int]
    is_text: bool
    max_new_tokens: int
    cut_short: bool
    stop_ids: frozenset[int]
    stop_strings: tuple[str, ...]
    settings: dict[str, float]
    logit_bias: dict[int, float]
    processor: Partial | None
    key: seeds.Key
    prompt: int

    @property
    def length(self) -> int:
        """The most tokens that it can come to."""
        return len(self.ids) + self.max_new_tokens

    @property
    def edits_logits(self) -> bool:
        penalized = any(self.settings[name] != off for name, off in PENALTIES.items())
        return penalized or bool(self.logit_bias) or self.processor is not None


def make_requests(
    prompts: Any,
    config: ModelSpec,
    assets: Assets,
    n: int,
    /,
    *,
    max_new_tokens: Any,
    seed: Any = 0,
    chat: bool | None = None,
    stop: Any = None,
    tools: Any = None,
    chat_template_kwargs: Any = None,
    **settings: Any,
) -> list[Request]:
    """`n` requests for each prompt. See `LanguageModel.generate`."""
    if unknown := sorted(settings.keys() - set(_KNOWN)):
        raise TypeError(
            f"Unknown setting {unknown[0]!r}; the sampling settings are {', '.join(_KNOWN)}."
        )
    batched, prompts = is_batch(prompts), as_batch(prompts)
    if not prompts:
        return []
    count, stored, requests = len(prompts), assets.generation_config, []
    bias, processor = settings.pop("logit_bias", None), settings.pop("logits_processor", None)
    lengths = _each(check_max_new_tokens, count, max_new_tokens=max_new_tokens)
    chosen = _each(lambda **given: _choose_settings(stored, given), count, **settings)
    biases = _each(
        lambda logit_bias: _check_bias(logit_bias, stored, config), count, logit_bias=bias
    )
    processors = _each(_ProcessorCheck(config), count, logits_processor=processor)
    stops = _each(lambda stop: _split_stops(stop, assets, config), count, stop=_as_lists(stop))
    variables = template_variables(tools, chat_template_kwargs, count)
    keys = seeds.for_samples(_keys(seed, count), n)
    for i, prompt in enumerate(prompts):
        name = f"Prompt {i}" if batched else "The prompt"
        ids, text = encode(prompt, name, config, assets, chat, variables[i])
        room = config.context_limit - len(ids)
        requests += [
            Request(
                ids=ids,
                is_text=text is not None,
                max_new_tokens=min(lengths[i], room),
                cut_short=lengths[i] > room,
                stop_ids=stops[i][0],
                stop_strings=stops[i][1],
                settings=chosen[i],
                logit_bias=biases[i],
                processor=processors[i],
                key=key,
                prompt=i,
            )
            for key in keys[i * n : (i + 1) * n]
        ]
    return requests


def check_max_new_tokens(max_new_tokens: Any) -> int:
    if not is_integer(max_new_tokens) or max_new_tokens < 0:
        raise ValueError(f"max_new_tokens must be an integer, 0 or more; got {max_new_tokens!r}.")
    return int(max_new_tokens)


def check_settings(settings: Mapping[str, Any]) -> None:
    """Checks those of `jquant.sample`, and the penalties."""
    sampling.check_settings(**{name: settings[name] for name in SETTINGS if name in settings})
    for name, off in PENALTIES.items():
        if not is_number(value := settings.get(name, off)):
            raise TypeError(f"{name} must be a number; got {value!r}.")
        is_factor = name == "repetition_penalty"
        if not float(_FLOAT32.tiny if is_factor else _FLOAT32.min) <= value <= float(_FLOAT32.max):
            wanted = "finite and above 0" if is_factor else "finite"
            raise ValueError(f"{name} must be {wanted} ({off:g} turns it off); got {value}.")


def template_variables(tools: Any, chat_template_kwargs: Any, count: int) -> list[dict[str, Any]]:
    """The arguments of `apply_chat_template` for each prompt."""

    def check(tools: Any, chat_template_kwargs: Any) -> dict[str, Any]:
        if not isinstance(given := chat_template_kwargs or {}, Mapping):
            raise TypeError(f"chat_template_kwargs must be a dict; got {given!r}.")
        if tools is not None and not is_list(tools):
            raise TypeError(f"tools must be a list of JSON schemas; got {tools!r}.")
        return {**given, "tools": tools} if tools else dict(given)

    return _each(check, count, tools=_as_lists(tools), chat_template_kwargs=chat_template_kwargs)


@dataclasses.dataclass
class _Lists:
    """An argument whose value for one prompt is a list itself."""

    value: Any
    is_per_prompt: bool


def _as_lists(value: Any) -> _Lists:
    """A flat list is for every prompt; a list of lists has an entry for each."""
    value = list(value) if isinstance(value, set | frozenset) else to_python(value)
    return _Lists(value, is_list(value) and any(v is None or is_list(v) for v in value))


def _each(check: Callable[..., T], count: int, /, **arguments: Any) -> list[T]:
    """``check(**arguments)`` for each prompt. An argument is one value, or one for each."""
    shared, columns = {}, {}
    for name, argument in arguments.items():
        nested = isinstance(argument, _Lists)
        value = argument.value if nested else to_python(argument)
        if not (argument.is_per_prompt if nested else is_list(value)):
            shared[name] = value
        elif len(value) != count:
            raise _not_per_request(name, [len(value)], count)
        elif not nested and (lists := [i for i, entry in enumerate(value) if is_list(entry)]):
            raise ValueError(f"Prompt {lists[0]}: {name} must be one value; got a list.")
        else:
            columns[name] = value
    if not columns:
        return [check(**shared)] * count
    results = []
    for i in range(count):
        try:
            results.append(check(**shared, **{k: to_python(v[i]) for k, v in columns.items()}))
        except (ValueError, TypeError) as error:
            raise named(error, f"Prompt {i}") from error.__cause__
    return results


def _not_per_request(name: str, shape: list[int], count: int) -> ValueError:
    return ValueError(
        f"{name} must be one value, or one for each of the {count} prompts; got shape {shape}."
    )


def _choose_settings(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, float]:
    asked = {name: value for name, value in given.items() if value is not None}
    settings = generation_config.sampling_settings(stored, asked)
    check_settings(settings)
    return settings


def _check_bias(given: Any, stored: Mapping[str, Any], config: ModelSpec) -> dict[int, float]:
    if (bias := stored.get("logit_bias") if given is None else given) is None:
        return {}
    if not isinstance(bias, Mapping):
        raise TypeError(f"logit_bias must be a dict from token ids to amounts; got {bias!r}.")
    checked = {}
    for key, value in bias.items():
        token = int(key) if isinstance(key, str) and key.isdecimal() else key  # As JSON has it.
        if not is_integer(token):
            raise TypeError(f"The keys of logit_bias must be token ids; got {key!r}.")
        amount = to_python(value)
        if not is_number(amount) or not amount <= float(_FLOAT32.max):
            raise ValueError(
                f"logit_bias[{key!r}] must be a finite number or -inf; got {amount!r}."
            )
        checked[int(token)] = float(amount) if amount >= float(_FLOAT32.min) else -math.inf
    check_in_vocabulary(list(checked), "logit_bias", config)
    return checked


class _ProcessorCheck:
    """Traces each function once, and gives the prompts that share it one pytree."""

    def __init__(self, config: ModelSpec) -> None:
        self._logits = jax.ShapeDtypeStruct((config.vocab_size,), np.float32)
        self._ids = jax.ShapeDtypeStruct((256,), np.int32)  # The shortest that it may get.
        self._checked: dict[int, Partial] = {}

    def __call__(self, logits_processor: Any) -> Partial | None:
        if (f := logits_processor) is None:
            return None
        if id(f) not in self._checked:
            wanted = "logits_processor must be a jittable function (ids, logits) -> logits"
            if not callable(f):
                raise TypeError(f"{wanted}; got {f!r}.")
            processor = f if isinstance(f, Partial) else Partial(f)
            try:
                result = jax.eval_shape(lambda f, *xs: f(*xs), processor, self._ids, self._logits)
            except (TypeError, ValueError, IndexError) as error:
                raise TypeError(f"{wanted}, for one request; it raised: {error}") from error
            if getattr(result, "shape", None) != self._logits.shape or result.dtype == bool:
                raise TypeError(f"{wanted} of shape {list(self._logits.shape)}; it gave {result}.")
            self._checked[id(f)] = processor
        return self._checked[id(f)]


def _keys(seed: Any, count: int) -> list[seeds.Key]:
    try:
        keys = check_seed(seed)
    except (ValueError, TypeError):
        if isinstance(seed, list | tuple):
            _each(lambda seed: check_seed(seed), count, seed=seed)  # Names the prompt.
        raise
    if keys.shape not in ((), (count,)):
        raise _not_per_request("seed", list(keys.shape), count)
    return seeds.for_prompts(keys, count)


def _split_stops(
    stop: Any, assets: Assets, config: ModelSpec
) -> tuple[frozenset[int], tuple[str, ...]]:
    """Ids replace the model's own stop tokens, strings add to them, and ``[]`` removes them."""
    if stop is None:
        return assets.stop_ids, ()
    entries = [to_python(entry) for entry in (stop if is_list(stop) else [stop])]
    if wrong := [e for e in entries if not (is_integer(e) or (isinstance(e, str) and e))]:
        raise ValueError(f"stop takes token ids and strings that are not empty; got {wrong[0]!r}.")
    ids = [entry for entry in entries if not isinstance(entry, str)]
    check_in_vocabulary(ids, "stop", config)
    strings = tuple(entry for entry in entries if isinstance(entry, str))
    if strings:
        _ = assets.tokenizer  # Stop strings need it, so a missing one is reported before any work.
    return assets.stop_ids if strings and not ids else frozenset(ids), strings
