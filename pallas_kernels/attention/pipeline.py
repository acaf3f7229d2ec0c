"""What differs between cards: how tiles reach shared memory, and how they are multiplied."""

from typing import Any, Protocol

import jax

from pallas_kernels.attention.share import Share
from pallas_kernels.mosaic.helpers import Index

KEYS, VALUES = 0, 1
Slabs = list[Any]  # A tile in shared memory, as slabs [TILE, SLAB].


class Pipeline(Protocol):
    """A block calls `start` and `fill`; then in each iteration, for the keys and then the values,
    `acquire`, a product and `release`; and at last `drain`.
    """

    name: str  # Of its kernel.

    @staticmethod
    def scratch(cache: jax.Array, stages: int, heads: int) -> dict[str, Any]:
        """The shared memory that it needs."""

    def __init__(
        self, share: Share, cache_gmem: tuple[Any, Any], scratch: dict[str, Any]
    ) -> None: ...

    def start(self) -> None:
        """Starts the copies that need not know the row's length."""

    def fill(self) -> None:
        """Starts those for the other stages."""

    def acquire(self, kind: int, i: Index) -> Slabs:
        """Waits for an iteration's `KEYS` or `VALUES`. Slots past the cache's end hold zeros."""

    def release(self, kind: int, i: Index) -> None:
        """Refills their stage."""

    def drain(self) -> None:
        """Waits for the first copies, if the block had no tokens."""

    def publish(self) -> None:
        """Lets the products see what the block has stored in shared memory."""

    def scores(self, keys_smem: Slabs, queries_smem: Any) -> jax.Array:
        """float32 ``[TILE, heads]``, for queries ``[slabs, heads, SLAB]``."""

    def mix(self, values_smem: Slabs, weights: jax.Array) -> list[jax.Array]:
        """float32 ``[SLAB, heads]`` for each slab, for 16-bit weights ``[TILE, heads]``."""
