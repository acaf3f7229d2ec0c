"""The host's record of which row holds which pages of the pool."""

import collections
from collections.abc import Hashable, Sequence

import numpy as np

from pallas_kernels import PAGE_SIZE, cdiv


class PageTable:
    """Hands out pages as tokens arrive. Rows that give the same key for a page share it.

    A row is admitted only if every page that it may come to need is left under `limit`. So a
    request that has started never waits, and is never read again.

    Attributes:
        table: int32 ``[rows, count]``: each row's pages, and then -1.
        size: The pages that the pool must have. It doubles, up to `limit`, when none is free.
    """

    def __init__(self, rows: int, count: int, size: int, limit: int) -> None:
        self.table, self.size, self._limit = np.full((rows, count), -1, np.int32), size, limit
        self._free = list(reversed(range(size)))
        self._pages: dict[Hashable, int] = {}
        self._users = collections.Counter[Hashable]()
        self._keys: list[list[Hashable]] = [[] for _ in range(rows)]
        self._promised = [0] * rows  # The further pages that each row may take.

    @property
    def held(self) -> int:
        return self.size - len(self._free)

    def admit(self, row: int, keys: Sequence[Hashable], tokens: int) -> list[int] | None:
        """Starts a row with the pages `keys`, and promises it room for `tokens` in all.

        Returns:
            The places in the row of the pages that are new, and so must be filled. None if there
            is no room.
        """
        new = [i for i, key in enumerate(keys) if key not in self._pages]
        most = cdiv(tokens, PAGE_SIZE)
        if self.held + sum(self._promised) + len(new) + most - len(keys) > self._limit:
            return None
        self._promised[row] = most
        for key in keys:
            self._append(row, key)
        return new

    def extend(self, row: int, tokens: int) -> bool:
        """Gives a row room for `tokens`, as far as it was promised; returns whether it grew."""
        count = min(cdiv(tokens, PAGE_SIZE) - len(self._keys[row]), self._promised[row])
        for _ in range(count):
            self._append(row, object())
        return count > 0

    def release(self, row: int) -> None:
        for key in self._keys[row]:
            self._users[key] -= 1
            if not self._users[key]:
                del self._users[key]
                self._free.append(self._pages.pop(key))
        self.table[row], self._keys[row], self._promised[row] = -1, [], 0

    def narrow(self, rows: list[int]) -> None:
        """Keeps these rows, in this order. The others must hold nothing."""
        self.table = self.table[rows]
        self._keys = [self._keys[row] for row in rows]
        self._promised = [self._promised[row] for row in rows]

    def _append(self, row: int, key: Hashable) -> None:
        if key not in self._pages:
            if not self._free:
                old, self.size = self.size, min(2 * self.size, self._limit)
                self._free.extend(reversed(range(old, self.size)))
            self._pages[key] = self._free.pop()
        self._users[key] += 1
        self.table[row, len(self._keys[row])] = self._pages[key]
        self._keys[row].append(key)
        self._promised[row] -= 1
