"""What many requests in one call cost: unequal lengths, shared prompts, a chat, and very many.

python -m benchmarks.batching [MODEL] [--suites mixed shared chat many] [--bits B] [--rounds R]
python -m benchmarks.batching MODEL --suites throughput [--activations fp8]
"""

import argparse
import functools
import itertools
import time
from collections.abc import Callable

import jax
import numpy as np

import jquant
from benchmarks import timing
from benchmarks.decode import in_new_process
from benchmarks.generate import device_name
from benchmarks.load import peak_bytes
from benchmarks.tables import grid

RANDOM = np.random.default_rng(0)
COUNTS = 1000, 10_000, 100_000
WARM_UP_TOKENS = 20_000  # By then, a job for a GPU has run each of its programs.
AFRESH = {"prefix_cache": False, "progress": False}  # No call gains by what another has read.


def prompt(length: int) -> list[int]:
    return RANDOM.integers(256, size=length).tolist()


def medians(calls: list[Callable[[], object]], rounds: int) -> list[float]:
    """After a round that compiles."""
    for call in calls:
        call()
    return timing.median_seconds(calls, rounds)


def mixed(model: jquant.LanguageModel, rounds: int) -> str:
    """One long request and 15 of 16 tokens in and 8 out: in one call, and in two."""
    short, lines = [prompt(16) for _ in range(15)], []
    run = functools.partial(functools.partial, model.generate, stop=[], **AFRESH)
    for length, count in (500, 64), (16, 128):
        long = prompt(length)
        calls = [
            run(long, max_new_tokens=count),
            run(short, max_new_tokens=8),
            run([long, *short], max_new_tokens=[count] + [8] * 15),
        ]
        seconds = medians(calls, rounds)
        ratio = f"{seconds[2] / (seconds[0] + seconds[1]):.2f}×"
        lines.append([f"{length} in, {count} out", *(f"{s:.2f}" for s in seconds), ratio])
    return grid(["the long request", "alone, s", "the 15, s", "together, s", "of the sum"], lines)


def shared(model: jquant.LanguageModel, rounds: int) -> str:
    """The time to one new token for each request, where 2048 tokens are common to all."""
    long = prompt(2048)
    run = functools.partial(functools.partial, model.complete, max_new_tokens=1, **AFRESH)
    calls = {
        "1 sample": run(long),
        "16 samples": run(long, n=16),
        "16 endings of 16 tokens": run([long + prompt(16) for _ in range(16)]),
    }
    seconds = medians(list(calls.values()), rounds)
    lines = ([n, f"{s:.3g}", f"{s / seconds[0]:.2f}×"] for n, s in zip(calls, seconds, strict=True))
    return grid(["of a 2048-token prompt", "s", "of one"], lines)


def chat(model: jquant.LanguageModel, rounds: int) -> str:
    """The time to the first token of each turn. A turn adds 64 tokens to the one before."""

    def turns(prefix_cache: bool) -> list[float]:
        ids, seconds = prompt(1920), []
        for _ in range(3):
            start = time.perf_counter()
            model.generate(ids, max_new_tokens=1, prefix_cache=prefix_cache)
            seconds.append(time.perf_counter() - start)
            ids = ids + prompt(64)
        return seconds

    seconds = np.median([[turns(False), turns(True)] for _ in range(1 + rounds)][1:], axis=0)
    lines = ([f"{1920 + 64 * i}", *(f"{s:.3g}" for s in row)] for i, row in enumerate(seconds.T))
    return grid(["a turn's tokens", "prefix_cache=False, s", "by default, s"], lines)


def throughput(model: jquant.LanguageModel, rounds: int) -> str:
    """Two jobs for a GPU. The peak memory is the process's, so the smaller job comes first."""
    random = np.random.default_rng(1)
    lengths, counts = (
        np.clip(random.lognormal(mean, 0.9, 64), 8, most).astype(int)
        for mean, most in ((5.3, 2000), (5.0, 1000))
    )
    jobs = {"64 of unequal lengths": (lengths, counts), "2048 of 128 and 128": ([128] * 2048,) * 2}
    lines = []
    for name, (lengths, counts) in jobs.items():
        options = {"max_new_tokens": counts, "temperature": 1.0, "top_p": 0.9, "stop": []}
        options |= AFRESH
        prompts = list(map(prompt, lengths))
        list(itertools.islice(model.stream(prompts, **options), WARM_UP_TOKENS))
        run = functools.partial(model.generate, prompts, **options)
        [seconds], peak = timing.median_seconds([run], rounds), timing.peak_gigabytes()
        lines.append([name, f"{seconds:.2f}", f"{sum(counts) / seconds:,.0f}", f"{peak:.1f}"])
    return grid(["requests", "s", "new tokens/s", "peak memory, GB"], lines)


def many(count: int) -> list[str]:
    """In a new process, with a model so small that the host's share of the work shows."""
    config = {"model_type": "llama", "vocab_size": 256, "hidden_size": 16, "num_hidden_layers": 1}
    config |= {"intermediate_size": 16, "num_attention_heads": 1}
    linears = [f"self_attn.{n}" for n in "qkvo"] + [f"mlp.{n}" for n in ("gate", "up", "down")]
    shapes = {f"model.layers.0.{name}_proj": (16, 16) for name in linears}
    shapes |= {f"model.layers.0.{n}_layernorm": (16,) for n in ("input", "post_attention")}
    shapes |= {"model.embed_tokens": (256, 16), "lm_head": (256, 16), "model.norm": (16,)}
    weights = {f"{n}.weight": RANDOM.standard_normal(s, np.float32) for n, s in shapes.items()}
    model = jquant.LanguageModel.from_pretrained(jquant.Checkpoint(weights, config=config))

    def run(count: int) -> float:
        prompts = [prompt(length) for length in RANDOM.integers(1, 33, count)]
        counts, start = RANDOM.integers(1, 9, count), time.perf_counter()
        model.complete(prompts, max_new_tokens=counts, temperature=1.0, progress=False)
        return time.perf_counter() - start

    for _ in range(3):
        run(COUNTS[0])  # Compiles.
    before, seconds = peak_bytes(), run(count)
    grew = (peak_bytes() - before) / 1e6
    return [f"{count:,}", f"{seconds:.1f}", f"{1e3 * seconds / count:.2f}", f"{grew:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    suites = ["mixed", "shared", "chat", "many"]
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--suites", nargs="+", choices=[*suites, "throughput"], default=suites)
    parser.add_argument("--bits", type=int)
    parser.add_argument("--activations", choices=["fp8"])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    print(f"{device_name()}, jax {jax.__version__}; medians of {args.rounds} rounds", end="\n\n")
    if timed := [f for f in (throughput, mixed, shared, chat) if f.__name__ in args.suites]:
        model = jquant.LanguageModel.from_pretrained(
            args.model, bits=args.bits, activations=args.activations
        )
        for suite in timed:
            print(suite(model, args.rounds), end="\n\n", flush=True)
    if "many" in args.suites:
        lines = [in_new_process(many, count) for count in COUNTS]
        print(grid(["prompts", "s", "ms each", "peak memory grew, MB"], lines))


if __name__ == "__main__":
    main()
