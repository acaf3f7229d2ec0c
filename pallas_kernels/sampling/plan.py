"""Chooses how a row is spread over the GPU. No choice here changes a token."""

import dataclasses

from pallas_kernels import target
from pallas_kernels.sampling.noise import LANES, TILE
from pallas_kernels.sizes import cdiv

# CUDA promises clusters of 8. Those of 16 fit a whole H100 SXM or H200, not a smaller Hopper card.
_SURE_CLUSTER, _MAX_CLUSTER, _WHOLE_CARD = 8, 16, 132
_LARGEST_GPC = 18  # A cluster lies within one group of processors, which has up to this many.
_MAX_RESIDENT_TILES = 32  # Each has a barrier, and Mosaic allows only this many in an array.
_MAX_CLUSTER_ROWS = 65535  # The cluster takes the grid's x axis, and the y axis ends here.
_MAX_WARPGROUPS = 5  # A thread needs 96 registers. With more warpgroups, ptxas 13.5 spills them.
_HOPPER_SHARED_BYTES = 218 * 1024
_COMMON_SHARED_BYTES = 90 * 1024  # What a block can have on every supported card.
_COPY_ALIGNMENT = 128  # Mosaic's bulk copies move a multiple of this many bytes.

# With five float32 tiles each, five blocks fit an H100's multiprocessor, so that some
# load while others search.
_TILES_PER_BLOCK = 5
_WARPGROUPS_WITH_HISTOGRAMS = 2  # Each repeats the search's scalar code, which is then longer.


@dataclasses.dataclass(frozen=True)
class Plan:
    """Tiles go in turn to the workers: the warpgroups of the blocks of a cluster."""

    blocks: int  # Per row. More than one makes a cluster, which needs Hopper.
    warpgroups: int  # Per block.
    resident: bool  # The row is copied to shared memory, or else read again in each pass.
    cache_maxima: bool = True  # Each group's maximum stays in shared memory, or is recomputed.

    @property
    def workers(self) -> int:
        return self.blocks * self.warpgroups

    def tiles_per_worker(self, vocab: int) -> int:
        return cdiv(cdiv(vocab, TILE), self.workers)


def choose(rows: int, vocab: int, itemsize: int, with_histograms: bool = False) -> Plan:
    """The plan for the current target."""
    tiles = cdiv(vocab, TILE)
    if target.compute_capability() != target.HOPPER or rows > _MAX_CLUSTER_ROWS:
        return _single_block(rows, tiles, with_histograms)

    processors = target.multiprocessors()
    spread = cdiv(tiles * rows, processors)  # Tiles per block if all processors had one block.
    most_blocks = _MAX_CLUSTER if processors >= _WHOLE_CARD else _SURE_CLUSTER
    per_block = max(cdiv(tiles, most_blocks), min(spread, _TILES_PER_BLOCK, tiles))
    blocks = cdiv(tiles, per_block)
    # While blocks are few, latency is all that counts: give each tile its own warpgroup.
    most = _WARPGROUPS_WITH_HISTOGRAMS if with_histograms else _TILES_PER_BLOCK
    # Clusters cannot reach all processors. With two warpgroups, two blocks can share one.
    if rows > processors // _LARGEST_GPC * (_MAX_CLUSTER // blocks) and blocks > 2:
        most = 2
    warpgroups = min(per_block, most) if rows * blocks <= processors else 1
    slots = warpgroups * cdiv(per_block, warpgroups)
    fits = slots * (TILE * itemsize + LANES * 4) <= _HOPPER_SHARED_BYTES
    aligned = vocab * itemsize % _COPY_ALIGNMENT == 0
    resident = fits and aligned and slots <= _MAX_RESIDENT_TILES
    return Plan(blocks, warpgroups, resident, slots * LANES * 4 <= _HOPPER_SHARED_BYTES)


def _single_block(rows: int, tiles: int, with_histograms: bool) -> Plan:
    """One block per row, with no cluster and no bulk copy: any card can run it."""
    crowded = rows > 4 * target.multiprocessors()
    most = _MAX_WARPGROUPS - 1 if with_histograms else _MAX_WARPGROUPS  # They take more registers.
    warpgroups = min(tiles, 2 if crowded else most)
    fits = (tiles + warpgroups) * LANES * 4 <= _COMMON_SHARED_BYTES
    return Plan(1, warpgroups, resident=False, cache_maxima=fits)
