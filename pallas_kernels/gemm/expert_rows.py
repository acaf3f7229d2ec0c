"""Gives each block of rows its own weight from a stack, in the sm90 and sm80 kernels."""

from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import pallas as pl

from pallas_kernels.gemm.config import Schedule
from pallas_kernels.gemm.place import Place
from pallas_kernels.mosaic.helpers import divide

Kernel = Callable[..., None]


def with_experts(
    kernel: Kernel, schedule: Schedule, weight_at: int, experts: jax.Array | None
) -> tuple[Kernel, tuple[jax.Array, ...]]:
    """`kernel`, made to take stacks, and the operands that must now lead.

    Operand `weight_at` is the stack of weights, and the next is the stack of biases or None.

    `experts` has the weight for each of `Schedule.m_blocks`. Where it is negative, the block reads
    and writes nothing. The blocks of a cluster have the same rows, so they all run or all skip.
    """
    if experts is None:
        return kernel, ()
    if schedule.persistent or experts.shape != (schedule.m_blocks,):
        raise ValueError(f"Each block must have one job and one expert: {schedule.config}.")

    def run(experts_gmem: Any, *refs: Any, **buffers: Any) -> None:
        row = Place.here(schedule).corner(0)[0]
        expert = experts_gmem[divide(row, schedule.config.rows)[0]]

        @pl.when(expert >= 0)
        def _() -> None:
            stacks = refs[weight_at : weight_at + 2]
            own = (None if gmem is None else gmem.at[expert] for gmem in stacks)
            kernel(*refs[:weight_at], *own, *refs[weight_at + 2 :], **buffers)

    return run, (experts,)
