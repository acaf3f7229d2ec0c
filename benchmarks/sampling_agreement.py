"""Counts how often a GPU's kernel and the same machine's CPU draw different tokens.

python -m benchmarks.sampling_agreement
"""

import concurrent.futures
import itertools
import os

import jax
import numpy as np

import jquant
from benchmarks import timing
from benchmarks.sampling import FILTERS

CASES = ((4096, 2048, 1024), (151936, 64, 256))  # Vocabulary, rows, steps.


def differences(vocab: int, rows: int, steps: int) -> int:
    """Rows are normal with a deviation from 1 to 4, and take the filters in turn."""
    rng = np.random.default_rng(0)
    logits = (rng.uniform(1, 4, (rows, 1)) * rng.standard_normal((rows, vocab))).astype(np.float32)
    random = [f for f in FILTERS.values() if f.temperature > 0]
    columns = zip(*itertools.islice(itertools.cycle(random), rows), strict=True)
    settings = jquant.sampling.check_settings(**dict(zip(random[0]._fields, columns, strict=True)))
    inputs = {"logits": logits, "seed": jquant.key(np.arange(rows)), **settings}
    on_gpu, on_cpu = (jax.device_put(inputs, jax.devices(kind)[0]) for kind in ("gpu", "cpu"))

    def compare(step: int) -> int:
        kernel = jquant.sample(**on_gpu, step=step, implementation="mosaic_gpu")
        cpu = jquant.sample(**on_cpu, step=step, implementation="xla")
        return int(np.sum(np.asarray(kernel) != np.asarray(cpu)))

    first = compare(0)
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        return first + sum(pool.map(compare, range(1, steps)))


def main() -> None:
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # Lets the threads run side by side.
    for vocab, rows, steps in CASES:
        count = differences(vocab, rows, steps)
        print(f"{timing.card()}, vocabulary {vocab}: {count} of {rows * steps} tokens differ")


if __name__ == "__main__":
    main()
