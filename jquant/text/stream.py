"""Turns tokens into text as they arrive."""

from collections.abc import Sequence

from jquant.text.tokenizer import Tokenizer


class TextStream:
    """Releases text once it is final: whole characters that cannot begin a stop string.

    The pieces add up to ``decode(all tokens)``, cut before the first stop string.

    Attributes:
        stopped: Whether a stop string has appeared.
    """

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str] = ()) -> None:
        self.stopped = False
        self._tokenizer, self._stop = tokenizer, stop
        self._step = tokenizer.decode_stream([])
        self._pending: list[int] = []  # The tokens that have given no text yet.
        self._held = ""  # The text that may begin a stop string.

    def push(self, token: int) -> str:
        """The text that `token` makes final; often empty."""
        self._pending.append(token)
        try:
            new = self._step(token)
        except Exception:  # An invalid byte made the decoder change text that it gave before.
            new = self._tokenizer.decode(self._pending)
            self._step = self._tokenizer.decode_stream(self._pending)
        if new:
            self._pending = []
        return self._release(new or "")

    def flush(self) -> str:
        """The text still held back, once no more tokens will come."""
        rest = self._tokenizer.decode(self._pending)
        return "" if self.stopped else self._release(rest) + self._held

    def _release(self, new: str) -> str:
        text = self._held + new
        if found := [text.index(stop) for stop in self._stop if stop in text]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        starts = (i for i in range(len(text)) if any(s.startswith(text[i:]) for s in self._stop))
        cut = next(starts, len(text))
        self._held = text[cut:]
        return text[:cut]
