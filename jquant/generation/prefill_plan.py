"""Decides in which passes through the model a call's prompts are read."""

import bisect
import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax

from jquant.generation import prefixes
from jquant.generation.prefix_cache import PrefixCache, least_tokens
from jquant.generation.prefixes import Prefix
from jquant.generation.steps import LEAST_PROMPT, bucket
from jquant.layers.forked_cache import sure_count
from jquant.models.decoder import Decoder

Ids = tuple[int, ...]

ROWS = (1, 4, 16)  # The batch sizes, few so that there are few programs.
_MOST_TOKENS = 4096  # In a batch of several rows. More would take memory and gain no speed.
# The sizes of packed chunks. A CPU gains nothing by the largest, and attention costs its square.
_CHUNKS = (64, 256, 1024)
# On an accelerator, those with no prefix before them. Each is read by one program.
WHOLE_CHUNKS = (128, 512, 2048)
_FEW_PROMPTS = 16  # In a call with more, they would push each other out of the prefix cache.


class Batch(NamedTuple):
    """Sequences that are read together: their indices, and the shape that they are padded to."""

    members: list[int]
    rows: int
    size: int


class Place(NamedTuple):
    """Where a pass's cache holds a prompt: the prefix from slot 0, and the ending from `start`.

    `copies` has the index of each prompt that is equal to it.
    """

    copies: list[int]
    prefix: Prefix
    row: int
    start: int


class Pass(NamedTuple):
    """One pass through the model.

    Attributes:
        prefix: What all its prompts begin with.
        endings: The rest of each prompt.
        rows, size: The shape that the endings are padded to.
        is_packed: Whether they lie one after another in one row, and not each in its own.
        planned: For `Decoder.empty_cache`.
        is_kept: Whether its one prompt is offered to the prefix cache.
    """

    prefix: Prefix
    endings: Sequence[Sequence[int]]
    rows: int
    size: int
    is_packed: bool = False
    planned: int | Sequence[int] = 0
    is_kept: bool = False

    @property
    def cache_size(self) -> int:
        held = self.size if self.is_packed else max(map(len, self.endings))
        return bucket(len(self.prefix.ids) + held, LEAST_PROMPT)

    @property
    def shape(self) -> tuple[object, ...]:
        """Passes with the same shape run the same programs."""
        before = [pass_for(part).shape for part in self.prefix.chain()[-1:] if part.cache is None]
        kind = self.is_packed, self.is_kept, bool(self.prefix.ids)
        return self.rows, self.size, self.cache_size, *kind, *before


def unpacked(
    prefix: Prefix, prompts: Sequence[Sequence[int]], planned: int | Sequence[int]
) -> Pass:
    """The pass that reads the rest of each prompt in a row of its own."""
    endings = [prompt[len(prefix.ids) :] for prompt in prompts]
    size = bucket(max(map(len, endings)), LEAST_PROMPT)
    return Pass(prefix, endings, len(endings), size, planned=planned)


def pass_for(prefix: Prefix, planned: int | Sequence[int] = 0) -> Pass:
    """The pass that reads a prefix itself."""
    return unpacked(prefix.parent or prefixes.NOTHING, [prefix.ids], planned)


def is_worth_keeping(ending: Sequence[int], can_rewind: bool) -> bool:
    """Whether a chat's next turn can use enough of what follows a prompt's prefix."""
    return (len(ending) if can_rewind else sure_count(len(ending))) >= least_tokens()


def plan(
    decoder: Decoder,
    prompts: Sequence[Sequence[int]],
    planned: Sequence[int],
    most_rows: int,
    kept: PrefixCache | None,
) -> Iterator[tuple[Pass, list[Place]]]:
    """Equal prompts are read once. Prompts whose `planned` lengths differ share nothing."""
    alike: dict[int, dict[Ids, list[int]]] = collections.defaultdict(dict)
    for index, (prompt, length) in enumerate(zip(prompts, planned, strict=True)):
        alike[length].setdefault(tuple(prompt), []).append(index)
    can_rewind = prefixes.can_rewind(decoder)
    for length, copies in alike.items():
        keeps_each = kept is not None and len(copies) <= _FEW_PROMPTS
        for prefix, together in _by_prefix(list(copies), kept):
            family, known = [], len(prefix.ids)
            for prompt in together:
                if keeps_each and is_worth_keeping(prompt[known:], can_rewind):
                    alone = unpacked(prefix, [prompt], length)._replace(is_kept=True)
                    yield alone, [Place(copies[prompt], prefix, 0, known)]
                else:
                    family.append(prompt)
            endings = [prompt[known:] for prompt in family]
            lengths, sizes = list(map(len, endings)), chunk_sizes(prefix)
            for members, rows, size in (
                chunks(lengths, sizes) if can_rewind else batches(lengths, most_rows)
            ):
                is_packed = can_rewind and size <= sizes[-1]
                places, start = [], known
                for row, i in enumerate(members):
                    places.append(Place(copies[family[i]], prefix, 0 if is_packed else row, start))
                    start += lengths[i] if is_packed else 0
                chosen = [endings[i] for i in members]
                yield Pass(prefix, chosen, rows, size, is_packed, length), places


def _by_prefix(prompts: list[Ids], kept: PrefixCache | None) -> Iterator[tuple[Prefix, list[Ids]]]:
    """Gives each prompt once, with the others that follow the same prefix."""
    by_start = collections.defaultdict(list)
    for prompt in prompts:
        by_start[(kept and kept.find(prompt)) or prefixes.NOTHING].append(prompt)
    for start, alike in by_start.items():
        known = len(start.ids)
        for count, members in prefixes.families([prompt[known:] for prompt in alike]):
            shared = Prefix(alike[members[0]][: known + count], start) if count else start
            yield shared, [alike[i] for i in members]


def chunks(lengths: Sequence[int], sizes: Sequence[int]) -> Iterator[Batch]:
    """Packs sequences into rows, each time the longest that fits. One that fits none goes alone."""
    total, by_length = sum(lengths), collections.defaultdict(list)
    for index in reversed(range(len(lengths))):
        by_length[lengths[index]].append(index)
    left = sorted(by_length)
    while left:
        least, *larger = [s for s in sizes if s >= left[-1]] or [bucket(left[-1], LEAST_PROMPT)]
        size = max([least, *(size for size in larger if size <= total * 4 // 3)])
        members, room = list[int](), size
        while (fitting := bisect.bisect(left, room)) and not (members and size > sizes[-1]):
            length = left[fitting - 1]
            members.append(by_length[length].pop())
            room, total = room - length, total - length
            if not by_length[length]:
                del left[fitting - 1]
        yield Batch(members, 1, size)


def chunk_sizes(prefix: Prefix) -> Sequence[int]:
    if jax.default_backend() == "cpu":
        return _CHUNKS[:-1]
    return _CHUNKS if prefix.ids else WHOLE_CHUNKS


def batches(lengths: Sequence[int], most_rows: int) -> Iterator[Batch]:
    """A row for each, longest first. A batch holds one bucket, and is three quarters full."""
    by_size = collections.defaultdict(list)
    for index, length in enumerate(lengths):
        by_size[bucket(length, LEAST_PROMPT)].append(index)
    for size, members in sorted(by_size.items(), reverse=True):
        start = 0
        while (left := len(members) - start) > 0:
            most = max(1, min(most_rows, _MOST_TOKENS // size, left * 4 // 3))
            rows = max(rows for rows in ROWS if rows <= most)
            yield Batch(members[start : start + rows], rows, size)
            start += rows
