"""Turns tokens into text as they arrive."""

from collections.abc import Sequence

from jquant.text.tokenizer import Tokenizer


class TextStream:
    """Releases text once it is final: whole characters that cannot begin a stop string.

    The pieces add up to what the tokens add to the decoded prompt, cut before the first stop
    string. Special tokens are left out, but a stop string that spells one out in full matches it.

    Attributes:
        stopped: Whether a stop string has appeared.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], stop: Sequence[str] = ()) -> None:
        self.stopped = False
        self._tokenizer, self._stop = tokenizer, stop
        # The decoder takes a final U+FFFD for half a character, and would give the prompt again.
        if tokenizer.decode(prompt).endswith("\N{REPLACEMENT CHARACTER}"):
            prompt = tokenizer.encode("a", add_special_tokens=False)
        self._step = tokenizer.decode_stream(prompt)
        self._pending: list[int] = []  # The tokens that have given no text yet.
        special = tokenizer.special_ids.items() if stop else ()
        self._special = {i: text for text, i in special if any(text in s for s in stop)}
        # Each character that may begin a stop string, and the special token it is from, or "".
        self._held: list[tuple[str, str]] = []

    def push(self, token: int, *, show: bool = True) -> str:
        """The text that `token` makes final; often empty. Without `show`, it adds none itself."""
        new = self._decode(token) if show else ""
        return self._release(new, self._special.get(token, ""))

    def flush(self) -> str:
        """The text still held back, once no more tokens will come."""
        if self.stopped:
            return ""
        return self._release(self._tokenizer.decode(self._pending)) + self._take(len(self._held))

    def _decode(self, token: int) -> str:
        self._pending.append(token)
        try:
            new = self._step(token)
        except Exception:  # An invalid byte made the decoder change text that it gave before.
            new = self._tokenizer.decode(self._pending)
            self._step = self._tokenizer.decode_stream(self._pending)
        if new:
            self._pending = []
        return new or ""

    def _release(self, new: str, special: str = "") -> str:
        self._held += [(c, "") for c in new] + [(c, special) for c in special]
        matches, beginnings = [], [len(self._held)]
        for stop in self._stop:
            # A stop string sees the plain text, and only those special tokens that it contains.
            places = [i for i, (_, source) in enumerate(self._held) if source in stop]
            text = "".join(self._held[i][0] for i in places)
            if stop in text:
                matches.append(places[text.index(stop)])
            beginnings += [place for i, place in enumerate(places) if stop.startswith(text[i:])]
        self.stopped = bool(matches)
        return self._take(min(matches or beginnings))

    def _take(self, count: int) -> str:
        taken, self._held = self._held[:count], [] if self.stopped else self._held[count:]
        return "".join(character for character, source in taken if not source)
