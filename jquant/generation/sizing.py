"""Chooses the rows and the pages of a continuous batch.

Sizes are powers of 2 or at their limits, so that other jobs compile nothing new.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jquant.generation import steps
from jquant.generation.edits import bias_entries
from jquant.generation.prefill_plan import Place
from jquant.generation.requests import Request
from jquant.models import paging
from jquant.models.decoder import Decoder
from pallas_kernels import FEW_ROWS, PAGE_SIZE, cdiv, next_power_of_2

_LEAST_PAGES = 32
_MOST_SPARE = 16  # To save compiling, a pool may have this many times the pages that it needs.
_MOST_NARROWER = 5  # Each width is a program.
_LEAST_TABLE = 4096  # The tokens that a row of the page table can list, where that is free.


class Size(NamedTuple):
    """The rows; the pages that the pool starts with, and may grow to; the steps in a call."""

    rows: int
    pages: int
    most_pages: int
    steps: int = 1


def choose(
    requests: Sequence[Request], places: Sequence[Place], most_rows: int, most_pages: int
) -> Size:
    """As many rows as the pages can keep busy, and a pool for the requests that join first.

    The requests and their places come in the order in which they join.
    """
    most_pages = max(most_pages, cdiv(max(r.length for r in requests) - 1, PAGE_SIZE))
    # Each request's share of the tokens after its prefix, and the tokens that it may add.
    pairs = zip(requests, places, strict=True)
    own = np.array([(len(r.ids) - len(place.prefix.ids)) / len(place.copies) for r, place in pairs])
    new = np.array([request.max_new_tokens for request in requests])
    busy = most_pages * PAGE_SIZE / max(PAGE_SIZE, (own + new).mean())
    rows = min(most_rows, next_power_of_2(min(len(requests), math.ceil(busy))))
    most_pages = min(most_pages, rows * steps.cache_size(requests) // PAGE_SIZE)

    # Most answers end long before a generous max_new_tokens. The pool grows for those that do not,
    # which compiles again. That is slow on a GPU, so there it starts with room for longer ones.
    likely = np.minimum(new[:rows], 128 if jax.default_backend() == "cpu" else 1024)
    tokens = _peak(own[:rows] + PAGE_SIZE, likely)  # A row's last page may be almost empty.
    tokens += sum(len(prefix.ids) for prefix in {place.prefix for place in places[:rows]})
    pages = next_power_of_2(max(_LEAST_PAGES, math.ceil(tokens / PAGE_SIZE)))
    count = 1 if new.max() == 1 else steps.steps_per_call()  # Further steps would all be wasted.
    return Size(rows, min(pages, most_pages), most_pages, count)


def with_known_pool(size: Size, known: Iterable[int], most_pages: int) -> Size:
    """Takes a larger pool whose programs are compiled, if there is one. No result depends on it."""
    most = min(most_pages, _MOST_SPARE * size.pages)
    pages = min((pages for pages in known if size.pages <= pages <= most), default=size.pages)
    return size._replace(pages=pages, most_pages=max(size.most_pages, pages))


def narrower(rows: int) -> list[int]:
    """The widths that a batch narrows to as its last requests run out: the powers of 4.

    A GPU takes half of a wide batch first, since many steps run there and each row costs time.
    """
    widths = {4**i for i in range(rows.bit_length()) if 4**i <= rows // 2}
    if jax.default_backend() != "cpu" and rows > 2 * FEW_ROWS:
        widths.add(next_power_of_2(rows) // 2)
    return sorted(widths, reverse=True)[:_MOST_NARROWER]


def row_length(decoder: Decoder, requests: Sequence[Request]) -> int:
    """The tokens that a row may hold.

    Where a longer row costs only entries in the page table, one length serves most jobs, and so
    they share their programs.
    """
    size = steps.cache_size(requests)
    is_free = paging.skips_unused_slots(decoder) and bias_entries(requests) is None
    return max(size, _LEAST_TABLE) if is_free else size


def _peak(start: np.ndarray, new: np.ndarray) -> float:
    """The most tokens that rows hold if they start together. That is just as one of them ends."""
    longest_first = np.argsort(-new)
    running = np.arange(1, len(new) + 1)
    return (np.cumsum(start[longest_first]) + running * new[longest_first]).max()
