"""Turns a prompt, be it text, chat messages or token ids, into checked token ids."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jquant.models.spec import ModelSpec
from jquant.text.assets import Assets
from jquant.text.chat import choose_template
from pallas_kernels import is_integer


class Prompt(NamedTuple):
    """Token ids, and the text that they came from, if any."""

    ids: list[int]
    text: str | None = None


def is_batch(prompts: Any) -> bool:
    """Whether `prompts` is a list of prompts, rather than a text, ids or a conversation."""
    if isinstance(prompts, list | tuple) and not prompts:
        return True
    if isinstance(prompts, np.ndarray | jax.Array) and prompts.ndim > 1:
        return True
    return is_list(prompts) and any(isinstance(p, str) or is_list(p) for p in prompts[:1])


def as_batch(prompts: Any) -> list[Any]:
    prompts = np.asarray(prompts) if isinstance(prompts, jax.Array) else prompts
    return list(prompts) if is_batch(prompts) else [prompts]


def encode(
    prompt: Any,
    name: str,
    config: ModelSpec,
    assets: Assets,
    chat: bool | None,
    variables: Mapping[str, Any],
) -> Prompt:
    """`name` stands for the prompt in errors, and `variables` are for the chat template."""
    if chat not in (None, True, False):
        raise TypeError(f"chat must be None, True or False; got {chat!r}.")
    if not isinstance(prompt, str) and not is_list(prompt):
        raise TypeError(
            f"{name} must be a string, a list of token ids or a list of messages; "
            f"got {type(prompt).__name__}."
        )
    if len(prompt) == 0:
        raise ValueError(f"{name} is empty: give at least one character or token.")
    if isinstance(prompt, str) and (chat or (chat is None and assets.tokenizer.chat_templates)):
        prompt = [{"role": "user", "content": prompt}]
    is_chat = all(isinstance(message, Mapping) for message in prompt)
    if is_chat and chat is False:
        raise ValueError(f"{name} is a list of messages, which chat=False cannot render.")
    if chat and not is_chat:
        raise ValueError(f"{name} is token ids, but chat=True applies a template to text.")
    if variables and not is_chat:
        raise ValueError(
            f"{name} does not go through a chat template, so {next(iter(variables))} would have "
            "no effect."
        )
    if is_chat or isinstance(prompt, str):
        encoded = _tokenize(prompt, name, assets, variables)
    else:
        encoded = Prompt(as_ids(prompt, name))
    _check_ids(encoded.ids, name, config)
    return encoded


def _tokenize(prompt: Any, name: str, assets: Assets, variables: Mapping[str, Any]) -> Prompt:
    tokenizer = assets.tokenizer
    try:
        if isinstance(prompt, str):
            return Prompt(tokenizer.encode(prompt), prompt)
        text = tokenizer.apply_chat_template(prompt, **variables)
        ids = tokenizer.encode(text, add_special_tokens=False)
    except (ValueError, TypeError) as error:
        raise named(error, name) from error.__cause__
    if tools := variables.get("tools"):
        template = choose_template(tokenizer.chat_templates, variables.get("chat_template"), tools)
        if "tools" not in template:
            warnings.warn("This model's chat template does not read tools.", stacklevel=2)
    return Prompt(ids, text)


def named(error: Exception, name: str) -> Exception:
    """`error`, starting with the name of the prompt that caused it."""
    return (TypeError if isinstance(error, TypeError) else ValueError)(f"{name}: {error}")


def as_ids(values: Any, name: str) -> list[int]:
    ids = list(to_python(values))
    if set(map(type, ids)) == {int}:  # The checks below would take milliseconds on a long prompt.
        return ids
    ids = [to_python(i) for i in ids]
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
    check_in_vocabulary(ids, name, config)


def check_in_vocabulary(ids: list[int], name: str, config: ModelSpec) -> None:
    if wrong := [i for i in ids if not 0 <= i < config.vocab_size]:
        raise ValueError(
            f"{name} holds token id {wrong[0]}, outside the vocabulary of {config.vocab_size}."
        )


def to_python(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic | jax.Array) else value


def is_list(value: Any) -> bool:
    if isinstance(value, np.ndarray | jax.Array):
        return value.ndim > 0
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)
