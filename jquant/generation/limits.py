"""How many requests may decode together, and how much memory their caches may take."""

from typing import Any

import jax

from jquant.layers.window_cache import WindowCache
from jquant.models import paging
from jquant.models.decoder import Decoder
from jquant.models.inputs import check_size
from pallas_kernels import PAGE_SIZE, cdiv, nbytes

_MOST_ROWS, _MOST_PAGED_ROWS = 256, 1024
_ROOM_PER_LOGIT = 64  # In bytes of the cache's room. What is left beside it holds the logits.
_CACHE_BYTES_ON_CPU, _PREFIX_BYTES_ON_CPU = 2 << 30, 1 << 30


class Limits:
    """`max_batch` and `cache_tokens`, each None unless the caller gave it."""

    def __init__(self, max_batch: Any, cache_tokens: Any) -> None:
        self.max_batch = None if max_batch is None else check_size("max_batch", max_batch)
        self.cache_tokens = (
            None if cache_tokens is None else check_size("cache_tokens", cache_tokens)
        )

    def given_rows(self, size: int) -> int:
        """The rows of `size` slots that the caller's own limits allow: one at least."""
        rows = self.max_batch or _MOST_ROWS
        return rows if self.cache_tokens is None else max(1, min(rows, self.cache_tokens // size))

    def rows(self, decoder: Decoder, size: int) -> int:
        """As `given_rows`; but without `cache_tokens`, no more than the device has room for."""
        if self.cache_tokens is not None:
            return self.given_rows(size)
        fitting = _cache_bytes(decoder) // max(1, nbytes(decoder.cache_shapes(1, size)))
        return min(self.given_rows(size), _power_of_2_in(fitting))

    def rows_and_pages(self, decoder: Decoder, size: int) -> tuple[int, int]:
        """The most that a paged cache for requests of up to `size` tokens may have."""
        rows, unpaged = self.max_batch or _paged_rows(decoder), paging.shapes(decoder, 1, size, 0)
        if self.cache_tokens is not None:
            rings = [layer.window for layer in unpaged if isinstance(layer, WindowCache)]
            pages = cdiv(self.cache_tokens, PAGE_SIZE)
            return min(rows, max(1, self.cache_tokens // max(rings, default=1)), pages), pages
        room, row_bytes = _cache_bytes(decoder), nbytes(unpaged)
        page_bytes = nbytes(paging.shapes(decoder, 0, size, 1))
        if row_bytes:  # Rows and pages get half of the room each, if there are both.
            room //= 2 if page_bytes else 1
            rows = min(rows, _power_of_2_in(room // row_bytes))
        if not page_bytes:
            return rows, rows * size // PAGE_SIZE
        step = _power_of_2_in(room // page_bytes // 4)  # So it is 4, 5, 6 or 7 times a power of 2.
        pages = max(1, room // page_bytes // step * step)
        return min(rows, pages), pages

    def prefix_cache_bytes(self, decoder: Decoder) -> int:
        """A sixteenth of the device's free memory, and no more than `cache_tokens` take."""
        on_cpu = jax.default_backend() == "cpu"
        most = _PREFIX_BYTES_ON_CPU if on_cpu else _cache_bytes(decoder) // 12
        if self.cache_tokens is None:
            return most
        return min(most, nbytes(decoder.cache_shapes(1, self.cache_tokens)))


def _paged_rows(decoder: Decoder) -> int:
    """A GPU's products gain up to about a thousand rows, if it has room for as many logits."""
    if jax.default_backend() == "cpu":
        return _MOST_ROWS
    fitting = _cache_bytes(decoder) // (_ROOM_PER_LOGIT * decoder.spec.vocab_size)
    return min(max(_MOST_ROWS, _power_of_2_in(fitting)), _MOST_PAGED_ROWS)


def _power_of_2_in(count: int) -> int:
    """One at least. With sizes rounded so, a small change in the free memory compiles nothing."""
    return 1 << max(1, count).bit_length() - 1


def _cache_bytes(decoder: Decoder) -> int:
    """Most of a device's free memory. The rest is for reading prompts, and for the logits."""
    is_placed = isinstance(decoder.norm, jax.Array)
    device = decoder.norm.addressable_shards[0].device if is_placed else jax.local_devices()[0]
    stats = device.memory_stats() or {}
    if "bytes_limit" not in stats:
        return _CACHE_BYTES_ON_CPU
    if jax.process_count() > 1:  # Every host must come to the same number.
        return stats["bytes_limit"] // 2
    return (stats["bytes_limit"] - stats["bytes_in_use"]) * 3 // 4
