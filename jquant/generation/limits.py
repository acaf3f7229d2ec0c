"""How many requests may decode together."""

import math
from typing import Any

import jax

from jquant.models.decoder import Decoder
from jquant.models.inputs import check_size

_MOST_ROWS = 256
_CACHE_BYTES_ON_CPU = 2 << 30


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
        arrays = jax.tree.leaves(decoder.cache_shapes(1, size))
        row_bytes = sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)
        fitting = max(1, _cache_bytes(decoder) // max(1, row_bytes))
        # A power of two, so that a small change in the free memory compiles nothing.
        return min(self.given_rows(size), 1 << fitting.bit_length() - 1)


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
