"""How the attention kernel's work is shared among blocks."""

import dataclasses
from typing import Literal

from pallas_kernels import target
from pallas_kernels.sizes import cdiv

TILE = 64  # Tokens in an iteration: the rows of a warpgroup's product.
# For each head_dim, the most query heads to a key head whose sums fit in registers.
LARGEST_GROUPS = {64: 16, 96: 16, 128: 16, 256: 16, 512: 8}
PAIRS_STEP = 16  # The kernel's rope turns a multiple of this many pairs.

_MOST_SPLITS = 32  # Each one lengthens the kernel that joins them.
_LARGEST_CLUSTER = 8  # The largest that CUDA promises.
# A further tile of so many features in each block takes less time than that kernel.
_JOIN_FEATURES = 128
_UNSPLIT_TILES = 4  # A row this short should take no longer than that kernel's launch.
# Rows in pages differ in length, and all wait for the longest. So they are split up to this many
# ways, in as many waves. On an H200, that halves the time for 16 rows of 280 tokens on average.
_WAVES = 4
_STAGES = 2  # More copies in flight only delay the first.
WIDEST_WITH_STAGES = 256  # Of wider heads, Hopper has room for one stage.
_SM80_FEATURES = 512  # Tiles of this many features in all take 64 of the 99 KB.


@dataclasses.dataclass(frozen=True)
class Plan:
    """How one call is cut up.

    Attributes:
        splits: The blocks that share one row's tokens for one key head.
        stages: The tiles in a block's ring. sm90 has a ring of keys and one of values, and sm80 has
            one for both.
        pipeline: Hopper's, or the one for every card.
        clustered: Whether those blocks form a cluster, and join their results themselves.
    """

    splits: int
    stages: int
    pipeline: Literal["sm90", "sm80"] = "sm90"
    clustered: bool = False


def choose(cache_shape: tuple[int, ...], window: int | None, is_paged: bool = False) -> Plan:
    """Splits rows as far as one wave of blocks allows, or a few. Their lengths play no part."""
    batch, kv_heads, max_length, head_dim = cache_shape
    tiles = cdiv(max_length, TILE)
    if window is not None:
        tiles = min(tiles, cdiv(window - 1, TILE) + 1)
    room = target.multiprocessors() // (batch * kv_heads)
    if is_paged:
        room = max(room, min(_WAVES, _WAVES * target.multiprocessors() // (batch * kv_heads)))
    most = max(1, min(room, tiles, _MOST_SPLITS))
    splits = most if tiles > _UNSPLIT_TILES else 1
    if target.compute_capability() != target.HOPPER:
        stages = 2 * min(_STAGES, cdiv(tiles, splits))
        return Plan(splits, min(stages, _SM80_FEATURES // head_dim), "sm80")
    cluster = min(2 ** (most.bit_length() - 1), _LARGEST_CLUSTER)
    added_features = (cdiv(tiles, cluster) - cdiv(tiles, splits)) * head_dim
    # In a later wave, a cluster would wait until there is room for all its blocks.
    is_one_wave = batch * kv_heads * cluster <= target.multiprocessors()
    pays = cluster > 1 and is_one_wave and added_features <= _JOIN_FEATURES
    clustered = pays and not target.interpreting()
    splits = cluster if clustered else splits
    stages = min(_STAGES, cdiv(tiles, splits)) if head_dim <= WIDEST_WITH_STAGES else 1
    return Plan(splits, stages, "sm90", clustered)
