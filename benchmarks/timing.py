"""Kernel time on a GPU, by CUPTI."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax

ROTATION_BYTES = 200e6  # Four times an H100's L2 cache.


def copies_for(nbytes: int) -> int:
    """How many copies of an input to cycle through, so that none is still in L2."""
    return min(128, max(2, math.ceil(ROTATION_BYTES / nbytes)))


def card() -> str:
    """The name of the device that is being timed."""
    return str(jax.devices()[0].device_kind)


def median_seconds(calls: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    """By the wall clock. They are timed in turns, so that a slow spell falls on all alike."""
    seconds: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, spent in zip(calls, seconds, strict=True):
            start = time.perf_counter()
            call()
            spent.append(time.perf_counter() - start)
    return list(map(statistics.median, seconds))


def peak_gigabytes() -> float:
    """The most that this process has held on the device; NaN on a CPU."""
    stats = jax.local_devices()[0].memory_stats() or {}
    return float(stats.get("peak_bytes_in_use", math.nan)) / 1e9


def kernel_microseconds(
    call: Callable[[int], Any], calls: int, rounds: int = 3, wait: Callable[[], None] | None = None
) -> float:
    """The time that the GPU's kernels run for one call: launch gaps are left out.

    `call(i)` starts the i-th call, in JAX or any other library in this process. The result is the
    median over `rounds` of the mean over `calls` consecutive calls, after as many to warm up.
    `wait` waits for another library's kernels.
    """
    from jax.experimental.mosaic.gpu import profiler

    def run() -> None:
        result = None
        for i in range(calls):
            result = None  # Freed first, so that every call can reuse the buffer.
            result = call(i)
        if wait is not None:
            wait()
        elif hasattr(result, "cpu"):  # A PyTorch tensor: reading an element waits for it.
            result.flatten()[:1].cpu()
        jax.block_until_ready(result)

    run.lower = run.trace = run  # type: ignore[attr-defined]  # Else the profiler would jit it.
    means = []
    for _ in range(rounds):
        _, kernels = profiler.Cupti(finalize=False).measure(run, aggregate=False)()
        if len(kernels) < calls:
            raise RuntimeError(f"The profiler saw {len(kernels)} kernels in {calls} calls.")
        means.append(1e3 * sum(milliseconds for _, milliseconds in kernels) / calls)
    # Hard work lowers the clock for a while, and the next case is not to pay for that.
    time.sleep(min(4 * calls * sum(means) / 1e6, 0.25))
    return statistics.median(means)


def rotation(inputs: Any) -> list[Any]:
    """Enough copies of a pytree of arrays that each call reads from memory, not from L2."""
    count = copies_for(sum(leaf.nbytes for leaf in jax.tree.leaves(inputs)))
    return [inputs, *(jax.tree.map(lambda leaf: leaf.copy(), inputs) for _ in range(count - 1))]


def calls_for(copies: int, operations: float) -> int:
    """Calls in a round: through all copies, and at least 16 unless they are long."""
    return max(copies, 3 if operations > 1e11 else 16)
