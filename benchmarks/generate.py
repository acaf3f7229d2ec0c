"""Decode rate of one model, dense and quantized, through `LanguageModel.stream`.

python -m benchmarks.generate [MODEL] [--tokens N] [--batch B] [--rounds R]
"""

import argparse
import pathlib
import re
import statistics
import time

import jax

import jquant

PROMPT = "Write a long story about a lighthouse keeper."
VARIANTS: dict[str, dict[str, int]] = {
    "dense": {},
    "bits=4": {"bits": 4},
    "bits=4, embedding_bits=4": {"bits": 4, "embedding_bits": 4},
    **{f'encoding="{name}"': {"encoding": name} for name in ("fp8", "nvfp4", "mxfp4", "nf4")},
}


def time_steps(model: jquant.LanguageModel, batch: int, tokens: int) -> list[float]:
    """The seconds from the call to each step's tokens, text included. Nothing stops early."""
    start = time.perf_counter()
    stream = model.stream([PROMPT] * batch, max_new_tokens=tokens, stop=[], temperature=0)
    return [time.perf_counter() - start for token in stream if token.request == batch - 1]


def device_name() -> str:
    cpuinfo = pathlib.Path("/proc/cpuinfo")
    if jax.default_backend() == "cpu" and cpuinfo.exists():
        names = re.findall(r"model name\s*: (.*)", cpuinfo.read_text())
        return f"{names[0]}, {len(names)} cores" if names else "CPU"
    return str(jax.devices()[0].device_kind)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    load = jquant.LanguageModel.from_pretrained
    models = {name: load(args.model, **options) for name, options in VARIANTS.items()}
    for model in models.values():
        time_steps(model, args.batch, args.tokens)  # Compiles.
    runs: dict[str, list[list[float]]] = {name: [] for name in models}
    for _ in range(args.rounds):  # In turns, so that a slow spell falls on all alike.
        for name, model in models.items():
            runs[name].append(time_steps(model, args.batch, args.tokens))

    print(f"{args.model} in {models['dense'].dtype}, batch {args.batch}, greedy")
    print(f"{device_name()}, jax {jax.__version__}; medians of {args.rounds} rounds\n")
    print("| weights | MB | first token, ms | tokens/s | range | against dense |")
    print("|---|---|---|---|---|---|")
    rates = {
        name: [args.batch * (len(run) - 1) / (run[-1] - run[0]) for run in timed]
        for name, timed in runs.items()
    }
    for name, model in models.items():
        rate, first = statistics.median(rates[name]), statistics.median(r[0] for r in runs[name])
        print(
            f"| {name} | {model.nbytes / 1e6:.0f} | {first * 1e3:.0f} | {rate:.1f} "
            f"| {min(rates[name]):.1f}–{max(rates[name]):.1f} "
            f"| {rate / statistics.median(rates['dense']):.2f}× |"
        )


if __name__ == "__main__":
    main()
