"""Times `jquant.sample` on a CPU beside the sort-based reference.

JAX_PLATFORMS=cpu python -m benchmarks.sampling_cpu
"""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jquant
from benchmarks.sampling import FILTERS, VOCAB, Filter, with_sort


def milliseconds(call: Callable[[int], Any], calls: int) -> float:
    """The median over three rounds of the mean over `calls` steps."""
    jax.block_until_ready(call(0))
    means = []
    for _ in range(3):
        start = time.perf_counter()
        for step in range(calls):
            jax.block_until_ready(call(step))
        means.append(1e3 * (time.perf_counter() - start) / calls)
    return statistics.median(means)


def ours(logits: jax.Array, f: Filter, step: int) -> jax.Array:
    return jquant.sample(logits, np.arange(len(logits)), step=step, **f._asdict())


def sorting(logits: jax.Array, f: Filter, step: int) -> jax.Array:
    rows = len(logits)
    settings = [np.full(rows, value, dtype) for value, dtype in zip(f, "fiff", strict=True)]
    return with_sort(logits, *settings, np.zeros((rows, 2), np.uint32), np.full(rows, step, "i"))


def main() -> None:
    print(f"Wall time in ms, jax {jax.__version__}, vocabulary {VOCAB}")
    print("batch | filter | jquant | sort | ratio")
    for batch, calls in (1, 8), (16, 1):
        logits = jax.device_put(np.random.default_rng(0).standard_normal((batch, VOCAB), "f"))
        for name, f in list(FILTERS.items())[:4]:
            fast = milliseconds(functools.partial(ours, logits, f), 2 * calls)
            slow = milliseconds(functools.partial(sorting, logits, f), calls)
            print(f"{batch} | {name} | {fast:.2f} | {slow:.1f} | {slow / fast:.1f}×")


if __name__ == "__main__":
    main()
