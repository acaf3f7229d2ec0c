"""Turns tokens into text as they arrive."""

from collections.abc import Callable, Sequence

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class TextStream:
    """Releases text once it is final: whole characters that cannot begin a stop string.

    The pieces add up to ``decode(all tokens)``, cut before the first stop string.

    Attributes:
        stopped: Whether a stop string has appeared.
    """

    def __init__(self, decode: Callable[[list[int]], str], stop: Sequence[str] = ()) -> None:
        self.stopped = False
        self._decode = decode
        self._stop = stop
        # A token's text may depend on the one before (a leading space), so the last tokens that
        # were read are decoded again with the new ones.
        self._tokens: list[int] = []
        self._context = 0  # How many of the tokens were read to their end.
        self._read = 0  # How many characters of the tokens' text were read.
        self._held = ""

    def push(self, token: int) -> str:
        """The text that `token` makes final; often empty."""
        self._tokens.append(token)
        text = self._decode(self._tokens)
        whole = text.rstrip(_INCOMPLETE)
        new = whole[self._read :]
        self._read += len(new)
        if new and whole == text:
            self._tokens = self._tokens[self._context :]
            self._context = len(self._tokens)
            self._read = len(self._decode(self._tokens))
        return self._release(new)

    def flush(self) -> str:
        """The text still held back, once no more tokens will come."""
        if self.stopped:
            return ""
        return self._release(self._decode(self._tokens)[self._read :]) + self._held

    def _release(self, new: str) -> str:
        text = self._held + new
        if found := [text.index(stop) for stop in self._stop if stop in text]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        starts = (i for i in range(len(text)) if any(s.startswith(text[i:]) for s in self._stop))
        cut = next(starts, len(text))
        self._held = text[cut:]
        return text[:cut]
