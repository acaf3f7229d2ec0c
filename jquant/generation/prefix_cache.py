"""Keeps the keys and values of long prompts between calls, for a chat's next turn."""

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import jax

from jquant.generation.limits import Limits
from jquant.generation.prefixes import Prefix, can_rewind, common_length
from jquant.models.cache import KVCache
from jquant.models.decoder import Decoder
from jquant.packed import meshes
from pallas_kernels import PAGE_SIZE, nbytes

_MOST_ENTRIES = 32
_SHORT_ENDING = 1024


class _Entry(NamedTuple):
    decoder: weakref.ref[Decoder]
    call: int  # The hash of the prompts of the call that read it.
    ids: tuple[int, ...]
    cache: KVCache


# Of all models, oldest first. It is replaced and never changed, so threads need no lock.
_entries: tuple[_Entry, ...] = ()


def clear(decoder: Decoder | None) -> None:
    """Drops a model's entries; with None, those of models that no longer exist."""
    global _entries
    _entries = tuple(entry for entry in _entries if entry.decoder() is not decoder)


def least_tokens() -> int:
    """The fewest that are worth keeping. A GPU reads fewer again in a few milliseconds."""
    return PAGE_SIZE if jax.default_backend() == "cpu" else 512


def suits(decoder: Decoder) -> bool:
    """Keys that depend on the length that a text will reach are of no use to a longer one."""
    return not decoder.spec.has_length_dependent_rope and meshes.find_mesh(decoder.norm) is None


class PrefixCache:
    """One call's view of the entries.

    A prompt that is read in other pieces gets other last bits. So a call that is repeated sees only
    the entries that it saw the first time, and gives the same results.
    """

    def __init__(self, decoder: Decoder, prompts: Sequence[Sequence[int]], limits: Limits) -> None:
        self._decoder, self._call = decoder, hash(tuple(hash(tuple(ids)) for ids in prompts))
        own = [entry for entry in _entries if entry.decoder() is decoder]
        calls = [entry.call for entry in own]
        self._is_repeat = self._call in calls
        self._visible = own[: calls.index(self._call)] if self._is_repeat else own
        self._can_rewind = can_rewind(decoder)
        self._most_bytes = limits.prefix_cache_bytes(decoder)
        self._found: dict[tuple[int, int], Prefix] = {}
        self.has_kept = False

    def find(self, ids: tuple[int, ...]) -> Prefix | None:
        """The longest start of `ids` that has been read. Equal starts give the same object."""
        lengths = [self._usable(entry, ids) for entry in self._visible]
        if (length := max(lengths, default=0)) < least_tokens():
            return None
        # After a prefix, a GPU attends in jnp. For a long ending, cuDNN reads the whole sooner.
        if jax.default_backend() != "cpu" and len(ids) - length > max(_SHORT_ENDING, length // 8):
            return None
        index = lengths.index(length)
        if (index, length) not in self._found:
            self._found[index, length] = Prefix(ids[:length], cache=self._visible[index].cache)
        return self._found[index, length]

    def _usable(self, entry: _Entry, ids: tuple[int, ...]) -> int:
        length = common_length(entry.ids, ids)
        if length == len(entry.ids):
            return length
        # Whole pages, so that prompts which part a token or two later still read one prefix.
        return length // PAGE_SIZE * PAGE_SIZE if self._can_rewind else 0

    def keep(self, ids: tuple[int, ...], cache: KVCache) -> None:
        """Keeps one row that holds `ids`, if it may. Its arrays must not be donated after that."""
        global _entries
        if self._is_repeat or len(ids) < least_tokens() or nbytes(cache.layers) > self._most_bytes:
            return
        # A NumPy array may change in place, and nothing would show that its keys are stale.
        if not all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(self._decoder)):
            return
        owner = weakref.ref(self._decoder, lambda _: clear(None))
        entries = (*_entries, _Entry(owner, self._call, ids, cache))
        entries = entries[-_MOST_ENTRIES:]
        while sum(nbytes(entry.cache.layers) for entry in entries) > self._most_bytes:
            entries = entries[1:]
        _entries, self.has_kept = entries, True
