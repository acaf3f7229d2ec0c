"""Times `jquant.sample` on a GPU, beside FlashInfer if it is installed.

    python -m benchmarks.sampling --out sampling.json [--logits smollm2.npy]

`benchmarks.sampling_logits` saves a real model's logits; `benchmarks.sampling_plot` draws the JSON.
"""

import argparse
import contextlib
import functools
import importlib.util
import json
import pathlib
import runpy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jquant
from benchmarks import runner, timing
from pallas_kernels.sampling import reference
from pallas_kernels.sampling.settings import Settings

VOCAB = 151936
BATCHES = (1, 16, 128)
CALLS = 48  # At least. Each has its own step, since the time depends on the draw.
NORMAL = {"normal": 1, "3 × normal": 3}


class Filter(NamedTuple):
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


FILTERS = {
    "top_p 0.95": Filter(top_p=0.95),
    "top_k 50, top_p 0.95": Filter(top_k=50, top_p=0.95),
    "top_p 0.1": Filter(top_p=0.1),
    "top_k 1000, top_p 0.95": Filter(top_k=1000, top_p=0.95),
    "min_p 0.05": Filter(min_p=0.05),
    "no filter": Filter(),
    "greedy": Filter(temperature=0),
}
TOP_P, TOP_K = list(FILTERS)[:2]


class Job(NamedTuple):
    sampler: str
    batch: int
    filters: tuple[str, ...] = tuple(FILTERS)
    rows: tuple[str, ...] = tuple(NORMAL)  # Or the path of a .npy file.
    vocab: int = VOCAB
    dtype: str = "float32"


# Given a filter and copies of the logits, a sampler returns the function that makes call i.
Sampler = Callable[[Filter, list[jax.Array]], Callable[[int], Any]]


def jax_sampler(job: Job, function: Callable[..., Any], target: str | None = None) -> Sampler:
    """Compiles ``function(logits, temperature, top_k, top_p, min_p, seed_words, step)``."""

    def settings(f: Filter) -> list[np.ndarray]:
        seeds = np.stack([np.zeros(job.batch), np.arange(job.batch)], 1).astype(np.uint32)
        return [*(np.full(job.batch, v, t) for v, t in zip(f, "fiff", strict=True)), seeds]

    steps = [np.full(job.batch, i, np.int32) for i in range(max(CALLS, timing.copies_for(1)))]
    logits = jax.ShapeDtypeStruct((job.batch, job.vocab), job.dtype)
    with jquant.gpu_target(target) if target else contextlib.nullcontext():
        compiled = jax.jit(function).lower(logits, *settings(Filter()), steps[0]).compile()
    device_steps = functools.cache(lambda: jax.device_put(steps))

    def bind(f: Filter, copies: list[jax.Array]) -> Callable[[int], Any]:
        arguments, step = jax.device_put(settings(f)), device_steps()
        return lambda i: compiled(copies[i % len(copies)], *arguments, step[i])

    return bind


def ours(logits: jax.Array, *arguments: jax.Array, **options: Any) -> Any:
    *settings, seeds, step = arguments
    named = dict(zip(Filter._fields, settings, strict=True))
    keys = jax.random.wrap_key_data(seeds)
    return jquant.sample(logits, keys, step=step, **named, implementation="mosaic_gpu", **options)


def one_seed_sampler(f: Filter, copies: list[jax.Array]) -> Callable[[int], Any]:
    """`jax.jit` of `sample` with constant settings, and one traced seed for all rows."""
    draw = jax.jit(functools.partial(jquant.sample, **f._asdict()))
    seeds = jax.device_put([np.int32(i) for i in range(max(CALLS, len(copies)))])
    return lambda i: draw(copies[i % len(copies)], seeds[i])


def with_sort(logits: jax.Array, *arguments: jax.Array) -> jax.Array:
    *settings, seeds, step = arguments
    return reference.sample(logits, Settings(*settings, step, jnp.zeros_like(step), seeds))


def flashinfer_sampler(route: str) -> Sampler:
    import torch
    from flashinfer import cake_sampling, sampling

    # Overlapped launches are off: a kernel that waits for the one before would be timed twice.
    def draw(x: Any, f: Filter, seed: int) -> Any:
        if route == "top-k first":
            return sampling.top_k_top_p_sampling_from_logits(
                x, f.top_k, f.top_p, seed=seed, offset=0
            )
        probs = sampling.softmax(x, enable_pdl=False)
        if route == "top-p":
            return sampling.top_p_sampling_from_probs(probs, f.top_p, seed=seed, offset=0)
        return cake_sampling.top_k_top_p_sampling_from_probs(
            probs, f.top_k, f.top_p, philox_seed=seed, philox_offset=0, enable_pdl=False
        )

    def bind(f: Filter, copies: list[jax.Array]) -> Callable[[int], Any]:
        tensors = [torch.from_dlpack(copy) for copy in jax.block_until_ready(copies)]
        return lambda i: draw(tensors[i % len(tensors)], f, 1 + i)

    return bind


def make_sampler(job: Job, baseline: pathlib.Path | None) -> Sampler:
    if job.sampler.startswith("FlashInfer"):
        return flashinfer_sampler(job.sampler.removeprefix("FlashInfer "))
    if job.sampler == "baseline":
        return jax_sampler(job, runpy.run_path(str(baseline))["sample"])
    if job.sampler == "jquant, one seed":
        return one_seed_sampler
    if job.sampler == "JAX sort":
        return jax_sampler(job, with_sort)
    function = functools.partial(ours, return_logprobs=job.sampler == "jquant, logprobs")
    return jax_sampler(job, function, "sm_80" if job.sampler == "jquant, no clusters" else None)


def make_logits(job: Job, rows: str) -> list[np.ndarray]:
    """Enough batches that none is still in L2 when its turn comes again."""
    count = timing.copies_for(job.batch * job.vocab * jnp.dtype(job.dtype).itemsize)
    if rows in NORMAL:
        pool = NORMAL[rows] * np.random.default_rng(0).standard_normal((128, job.vocab), np.float32)
    else:
        pool = np.load(rows)
    pool = pool.astype(jnp.dtype(job.dtype))
    return [pool[(i * job.batch + np.arange(job.batch)) % len(pool)] for i in range(count)]


def check(call: Callable[[int], Any], logits: np.ndarray, f: Filter) -> None:
    """Raises if a token of the first rows is outside the kept set, as float64 has it."""
    tokens = call(0)
    tokens = tokens.cpu() if hasattr(tokens, "cpu") else jax.tree.leaves(tokens)[0]
    for token, row in zip(np.asarray(tokens)[:4], logits[:4].astype(np.float64), strict=True):
        kth = np.partition(row, -f.top_k)[-f.top_k] if f.top_k else -np.inf
        weights = np.exp(row - row.max()) * (row >= kth)
        ahead = weights[row > row[token]].sum() / weights.sum()
        if weights[token] <= f.min_p * 0.9999 or ahead > (f.top_p + 1e-4) * f.temperature:
            raise AssertionError(f"Token {token} is outside the kept set of {f}.")


def cases(job: Job, baseline: pathlib.Path | None) -> Iterator[runner.Case]:
    sampler = make_sampler(job, baseline)
    for rows in job.rows:
        logits = make_logits(job, rows)
        copies = jax.device_put(logits)
        calls = 4 if job.sampler == "JAX sort" else max(CALLS, len(copies))
        for name in job.filters:
            call = sampler(FILTERS[name], copies)
            labels = job._asdict() | {"rows": pathlib.Path(rows).stem, "filter": name}
            del labels["filters"]
            yield runner.Case(
                labels | {"card": timing.card()},
                functools.partial(check, call, logits[0], FILTERS[name]),
                functools.partial(timing.kernel_microseconds, call, calls),
            )


def jobs(options: argparse.Namespace) -> Iterator[Job]:
    both, normal = (TOP_P, TOP_K), ("normal",)
    for batch in BATCHES:
        yield Job("jquant", batch)
        yield Job("jquant, one seed", batch, both)
        yield Job("jquant, logprobs", batch, both)
        if importlib.util.find_spec("flashinfer"):
            yield Job("FlashInfer top-p", batch, (TOP_P,))
            yield Job("FlashInfer top-k first", batch, (TOP_K,))
            yield Job("FlashInfer cake", batch, (TOP_K,))
        if options.baseline:
            yield Job("baseline", batch, both)
        if options.logits:
            vocab = np.load(options.logits, mmap_mode="r").shape[1]
            yield Job("jquant", batch, tuple(FILTERS)[:4], (str(options.logits),), vocab)
            yield Job("jquant, logprobs", batch, both, (str(options.logits),), vocab)
        if not options.quick:
            yield Job("jquant", batch, both, normal, vocab=50257)
            yield Job("jquant", batch, both, normal, dtype="bfloat16")
            yield Job("jquant, no clusters", batch, both, normal)
            yield Job("JAX sort", batch, (TOP_P,), normal)


def print_table(records: list[dict[str, Any]]) -> None:
    lines: dict[tuple[Any, ...], dict[int, float]] = {}
    columns = ("filter", "rows", "vocab", "dtype", "sampler")
    for record in records:
        times = lines.setdefault(tuple(record[column] for column in columns), {})
        times[record["batch"]] = record["us"]
    print(f"Kernel time in µs on {records[0]['card']}")
    print(*columns, *(f"batch {batch}" for batch in BATCHES), sep=" | ")
    for case, times in sorted(lines.items()):
        print(*case, *(f"{times.get(batch, np.nan):.1f}" for batch in BATCHES), sep=" | ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=pathlib.Path, help="write the results here as JSON")
    parser.add_argument("--logits", type=pathlib.Path, help="a .npy file of [rows, vocab] logits")
    parser.add_argument("--quick", action="store_true", help="leave out the variants")
    parser.add_argument(
        "--baseline",
        type=pathlib.Path,
        help="a Python file with sample(logits, temperature, top_k, top_p, min_p, seeds, step), "
        "each setting having one value per row and seeds being uint32[batch, 2]",
    )
    options = parser.parse_args()

    records = runner.run([functools.partial(cases, job, options.baseline) for job in jobs(options)])
    if options.out:
        options.out.write_text("[\n" + ",\n".join(map(json.dumps, records)) + "\n]\n")
    print_table([record for record in records if "us" in record])
    if failures := [record for record in records if "failure" in record]:
        raise SystemExit("\n".join(map(str, failures)))


if __name__ == "__main__":
    main()
