"""Two workers take turns at the tensor cores, a tile each. Below Pallas.

While one multiplies, the other scales its sums and decodes its next tile. Left to themselves, they
often fall into step, and the tensor cores idle. The interpreter takes no turns.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from pallas_kernels import target
from pallas_kernels.gemm.config import Config
from pallas_kernels.mosaic import ptx

# Warpgroup i waits for its turn at named barrier 8 + i. Mosaic's own have the lowest numbers.
_TURN, _BOTH = 8, 2 * ptx.WARPGROUP


@contextlib.contextmanager
def taking_turns(config: Config) -> Iterator[None]:
    """Encloses all that a worker does. Warpgroup 0 is given the first turn, and ends the last."""

    def in_warpgroup(index: int, action: str) -> None:
        @plgpu.inline_mgpu()
        def run(_: Any) -> None:
            ptx.effect(f"@$0 bar.{action} {_TURN}, {_BOTH};", _warpgroup() == index)

        if config.takes_turns and not target.interpreting():
            run()

    in_warpgroup(1, "arrive")
    yield
    in_warpgroup(0, "sync")


def begin(weights: Sequence[ir.Value]) -> None:
    """Waits for this worker's turn, once its `weights` have been decoded."""
    ptx.effect(f"bar.sync $0, {_BOTH};", _warpgroup() + _TURN, *weights)


def end() -> None:
    ptx.effect(f"bar.arrive $0, {_BOTH};", (_warpgroup() ^ 1) + _TURN)


def _warpgroup() -> Any:
    return ptx.thread() // ptx.WARPGROUP
