"""Text to token ids and back, from a checkpoint's tokenizer files and chat templates."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jquant.formats import settings as read
from jquant.text import chat
from jquant.text.backend import Backend
from jquant.text.tokenizer_config import TokenizerConfig

# Arguments of transformers' apply_chat_template that must not pass for a template's variables.
_UNSUPPORTED = (
    "padding",
    "return_assistant_tokens_mask",
    "sanitize_control_tokens",
    "tokenizer_kwargs",
)


class Tokenizer:
    """A model's tokenizer, from its small `files` and its config.json.

    Attributes:
        special_tokens: The text of each named token, such as ``"bos_token"``.
        special_ids: The id of each token that `decode` leaves out, by its text.
        eos_id: The id of the ``"eos_token"``, if there is one.
        chat_templates: The model's templates by name; the usual one is ``"default"``.
    """

    def __init__(self, files: Mapping[str, bytes], config: Mapping[str, Any] | None = None) -> None:
        stored = TokenizerConfig(files, config or {})
        self._backend, self._settings = Backend(files["tokenizer.json"], stored), stored.settings
        added = self._backend.added_tokens()
        ids = {token["content"]: i for i, token in added.items()}
        self.special_tokens = {name: token["content"] for name, token in stored.named.items()}
        self.special_ids = {text: i for text, i in ids.items() if added[i]["special"]}
        self.eos_id = ids.get(self.special_tokens.get("eos_token"))
        self.chat_templates = chat.read_templates(files, stored.settings)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The ids of `text`. If it begins with the BOS token already, none is added."""
        if not isinstance(text, str):
            raise TypeError(f"text must be a string; got {type(text).__name__}.")
        try:
            text.encode()
            ids = self._backend.encode(text, add_special_tokens)
        except Exception as error:  # tokenizers 0.2x raises the base class.
            raise ValueError(f"The text cannot be tokenized: {error}.") from None
        bos = self.special_tokens.get("bos_token")
        if add_special_tokens and bos and text.startswith(bos):
            plain = self.encode(text, add_special_tokens=False)
            if ids[: len(plain) + 1] == plain[:1] + plain:
                return ids[1:]
        return ids

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = True) -> str:
        """The text of `ids`. Bytes that make no whole character read as U+FFFD."""
        ids = [int(i) for i in ids]
        if ids and min(ids) < 0:
            raise ValueError(f"Token ids cannot be negative; got {min(ids)}.")
        return self._backend.decode(ids, skip_special_tokens)

    def decode_stream(self, context: Sequence[int]) -> Callable[[int], str | None]:
        """A function from each id after `context` to its text, or None for half a character."""
        return self._backend.decode_stream(context)

    def apply_chat_template(
        self,
        messages: chat.Conversation | Sequence[chat.Conversation],
        *,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool | str = False,
        chat_template: str | None = None,
        tokenize: bool = False,
        truncation: bool = False,
        max_length: int | None = None,
        return_dict: bool = False,
        return_tensors: str | None = None,
        **variables: Any,
    ) -> Any:
        """The text of a conversation, which holds its special tokens already; or else its ids.

        Args:
            messages: A list such as ``[{"role": "user", "content": "Hi"}]``, or a list of those.
            add_generation_prompt: Opens the assistant's turn. It is on by default, unless the
                final message is continued.
            continue_final_message: Leaves the last message open. A string names the field to
                continue, in place of ``"content"``.
            chat_template: The name of one of `chat_templates`, or a template's source.
            tokenize: Returns token ids. The next four arguments matter only then.
            truncation, max_length: Cuts the ids to `max_length`, or else ``model_max_length``.
            return_dict: Returns ``{"input_ids": ..., "attention_mask": ...}``.
            return_tensors: ``"np"`` returns arrays ``[conversations, tokens]`` in place of lists.
            **variables: For the template, such as ``tools`` or ``enable_thinking``.
        """
        if asked := [name for name in _UNSUPPORTED if variables.get(name)]:
            raise ValueError(f"apply_chat_template does not support {asked[0]}.")
        if continue_final_message and add_generation_prompt:
            raise ValueError("Give continue_final_message or add_generation_prompt, not both.")
        if add_generation_prompt is None:
            add_generation_prompt = not continue_final_message
        given = {"tools": None, "documents": None, **self.special_tokens, **variables}
        given["add_generation_prompt"] = add_generation_prompt
        template = chat.choose_template(self.chat_templates, chat_template, given["tools"])
        batch: list[Any] = list(messages)
        batched = any(isinstance(item, list | tuple) for item in batch[:1])
        texts = [
            chat.render(template, conversation, given, continue_final_message)
            for conversation in (batch if batched else [batch])
        ]
        if not tokenize:
            return texts if batched else texts[0]
        rows = [self.encode(text, add_special_tokens=False) for text in texts]
        if truncation:
            rows = [self._truncate(row, max_length) for row in rows]
        ids = _arrange(rows, batched, return_tensors)
        mask = _arrange([[1] * len(row) for row in rows], batched, return_tensors)
        return {"input_ids": ids, "attention_mask": mask} if return_dict else ids

    def _truncate(self, ids: list[int], max_length: int | None) -> list[int]:
        name = "model_max_length" if max_length is None else "max_length"
        limit = (self._settings.get(name) or np.inf) if max_length is None else max_length
        if not isinstance(limit, int | float | np.integer) or not limit >= 1:
            raise ValueError(f"{name} must be a positive integer; got {limit!r}.")
        count = int(min(limit, len(ids)))
        from_left = read.word(self._settings, "truncation_side") == "left"
        return ids[len(ids) - count :] if from_left else ids[:count]


def _arrange(rows: list[list[int]], batched: bool, return_tensors: str | None) -> Any:
    if return_tensors is None:
        return rows if batched else rows[0]
    if return_tensors != "np":
        raise ValueError(f"return_tensors must be None or 'np'; got {return_tensors!r}.")
    if len(set(map(len, rows))) > 1:
        raise ValueError("return_tensors needs conversations of the same length in tokens.")
    return np.array(rows)
