"""How the attention kernel's work is shared among blocks."""

import dataclasses

from pallas_kernels import target
from pallas_kernels.sizes import cdiv

TILE = 64  # Tokens in an iteration: the rows of one wgmma.
# For each head_dim, the most query heads to a key head whose sums fit in registers.
LARGEST_GROUPS = {64: 16, 96: 16, 128: 16, 256: 16, 512: 8}
PAIRS_STEP = 16  # The kernel's rope turns a multiple of this many pairs.

_MOST_SPLITS = 32  # Each one lengthens the kernel that joins them.
_UNSPLIT_TILES = 4  # A row this short should take no longer than that kernel's launch.
_STAGES = 2  # More copies in flight only delay the first.
WIDEST_WITH_STAGES = 256  # Of wider heads, shared memory holds one tile of keys and of values.


@dataclasses.dataclass(frozen=True)
class Plan:
    splits: int  # The blocks that share one row's tokens for one key head.
    stages: int  # The tiles of keys, and of values, in a block's shared memory or in flight.


def choose(cache_shape: tuple[int, ...], window: int | None) -> Plan:
    """Splits rows as far as one wave of blocks allows. The rows' lengths play no part."""
    batch, kv_heads, max_length, head_dim = cache_shape
    tiles = cdiv(max_length, TILE)
    if window is not None:
        tiles = min(tiles, cdiv(window - 1, TILE) + 1)
    room = target.multiprocessors() // (batch * kv_heads)
    splits = max(1, min(room, tiles, _MOST_SPLITS)) if tiles > _UNSPLIT_TILES else 1
    stages = _STAGES if head_dim <= WIDEST_WITH_STAGES else 1
    return Plan(splits, stages=min(stages, cdiv(tiles, splits)))
