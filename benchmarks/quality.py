"""Perplexity against size on SmolLM2-135M-Instruct, in float32.

python -m benchmarks.quality --write-peer DIR [--methods M ...]    # needs llmcompressor 0.15
python -m benchmarks.quality [--peer DIR] [--methods M ...] [--bits B ...] [--texts T ...]

Integers are symmetric, in groups of 64. A method such as "gptq-nvfp4" names another encoding.
Both texts come with Python, so the figures need CPython 3.11.7. A model is calibrated on a text's
first 6 × 512 tokens and scored on the last 8 × 512. New rows replace their likes in `--out`.
"""

import argparse
import json
import operator
import pathlib
import platform
import pydoc_data.topics
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import jquant
from benchmarks.generate import device_name
from jquant.packed.checks import FLOAT_ENCODINGS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP_SIZE, WINDOW, SHORT_WINDOW = 64, 512, 64
TEXTS = ("pydoc", "argparse")
METHODS = (
    *("dense", "rtn", "gptq", "gptq-short", "llmcompressor"),
    *(f"rtn-{encoding}" for encoding in FLOAT_ENCODINGS),
    *("gptq-nvfp4", "gptq-mxfp4", "llmcompressor-nvfp4"),
    "rtn-a8-fp8",  # With FP8 activations too.
)
# In a file: the codes, and the scales. NF4's are in the model's bfloat16.
BITS_PER_WEIGHT = {"fp8": 8 + 32 / 128**2, "nvfp4": 4.5, "mxfp4": 4.25, "nf4": 4.25}
RESULTS = pathlib.Path(__file__).parent / "results" / "quality.json"

Row = dict[str, Any]
Windows = dict[str, np.ndarray]


def read_texts(model: jquant.LanguageModel) -> tuple[Windows, Windows]:
    """The calibration and the evaluation windows of each text."""
    topics = pydoc_data.topics.topics
    texts = {
        "pydoc": "\n".join(topics[key] for key in sorted(topics)),
        "argparse": pathlib.Path(argparse.__file__).read_text(encoding="utf-8"),
    }
    tokens = {name: np.array(model.tokenizer.encode(text)) for name, text in texts.items()}
    return (
        {name: ids[: 6 * WINDOW].reshape(6, WINDOW) for name, ids in tokens.items()},
        {name: ids[-8 * WINDOW :].reshape(8, WINDOW) for name, ids in tokens.items()},
    )


def encoding_of(method: str) -> str:
    suffix = method.rpartition("-")[2]
    return suffix if suffix in FLOAT_ENCODINGS else "int"


def write_peer(method: str, windows: np.ndarray, folder: pathlib.Path) -> None:
    """Saves llmcompressor's 4-bit GPTQ model, made with its default settings."""
    import datasets
    import llmcompressor
    import transformers
    from llmcompressor.modifiers.quantization import GPTQModifier

    weights = {"num_bits": 4, "symmetric": True, "strategy": "group", "group_size": GROUP_SIZE}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    is_nvfp4 = encoding_of(method) == "nvfp4"
    scheme = {"targets": "Linear", "scheme": "NVFP4A16"} if is_nvfp4 else {"config_groups": groups}
    rows = {"input_ids": windows.tolist(), "attention_mask": np.ones_like(windows).tolist()}
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    llmcompressor.oneshot(
        model=model,
        dataset=datasets.Dataset.from_dict(rows),
        recipe=GPTQModifier(**scheme, ignore=["lm_head"]),
        num_calibration_samples=len(windows),
        max_seq_length=WINDOW,
    )
    model.save_pretrained(folder, save_compressed=True)


def quantize(
    dense: jquant.LanguageModel, method: str, bits: int, windows: np.ndarray
) -> jquant.LanguageModel:
    if (encoding := encoding_of(method)) != "int":
        if method.startswith("gptq"):
            return jquant.quantize_model(dense, windows, encoding=encoding)
        options = {"encoding": encoding, "activations": "fp8" if "-a8-" in method else None}
        return jquant.LanguageModel.from_pretrained(MODEL, **options, dtype="float32")
    settings: dict[str, Any] = {"bits": bits, "group_size": GROUP_SIZE, "symmetric": True}
    if method == "gptq":
        return jquant.quantize_model(dense, windows, **settings)
    if method == "gptq-short":
        return jquant.quantize_model(dense, windows, window=SHORT_WINDOW, **settings)
    stored = dense.to_checkpoint()
    tensors = {
        name: jquant.quantize(w.astype("float32"), **settings) if "_proj." in name else w
        for name, w in stored.items()
    }
    checkpoint = jquant.Checkpoint(tensors, stored.config, stored.files)
    return jquant.LanguageModel.from_pretrained(checkpoint, dtype="float32")


def megabytes(dense: jquant.LanguageModel, bits: int, encoding: str) -> float:
    """Codes, each group's scale and any zero point, as GPTQ has it, and the rest in 16 bits."""
    per_weight = bits if bits == 16 else bits + (16 + bits) / GROUP_SIZE
    per_weight = BITS_PER_WEIGHT.get(encoding, per_weight)
    tensors = dense.to_checkpoint().items()
    return sum(w.size * (per_weight if "_proj." in name else 16) for name, w in tensors) / 8e6


def plan(args: argparse.Namespace) -> Iterator[tuple[str, int, str | None]]:
    """Each model's method, bits and calibration text."""
    for method in args.methods:
        widths = {"dense": [16], "llmcompressor": [4]}.get(method, args.bits)
        if (encoding := encoding_of(method)) != "int":
            widths = [FLOAT_ENCODINGS[encoding].bits]
        for bits in widths:
            if method.startswith(("dense", "rtn")):
                yield method, bits, None
            elif method != "gptq-short" or bits == 2:
                yield from ((method, bits, t) for t in args.texts if bits == 4 or t == "pydoc")


def measure(args: argparse.Namespace, dense: jquant.LanguageModel) -> Iterator[Row]:
    calibration, held_out = read_texts(dense)
    for method, bits, text in plan(args):
        encoding = encoding_of(method)
        row: Row = {"method": method, "bits": bits, "calibration": text}
        row["megabytes"] = round(megabytes(dense, bits, encoding), 1)
        wall, cpu = time.perf_counter(), time.process_time()
        if method.startswith("llmcompressor"):
            if not args.peer:
                continue
            model = jquant.LanguageModel.from_pretrained(args.peer / method / text, dtype="float32")
        elif method == "dense":
            model = dense
        else:
            model = quantize(dense, method, bits, calibration[text or "pydoc"])
        if method in ("gptq", f"gptq-{encoding}"):
            row["wall_seconds"] = round(time.perf_counter() - wall)
            row["cpu_seconds"] = round(time.process_time() - cpu)
        row["perplexity"] = {
            name: round(jquant.evaluate(model, held_out[name]).perplexity, 3)
            for name in TEXTS[: 2 if bits in (4, 16) or encoding != "int" else 1]
        }
        yield row | {"device": device_name(), "jax": jax.__version__}


def plot(rows: list[Row]) -> Any:
    """Integer weights' perplexity on pydoc against their size, as a Matplotlib figure."""
    from matplotlib import pyplot, ticker

    rows = [row for row in rows if encoding_of(row["method"]) == "int"]
    figure, axes = pyplot.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
    styles = {
        "rtn": ("rounding", "s--", "tab:gray"),
        "llmcompressor": ("llmcompressor 0.15, GPTQ", "^", "tab:orange"),
        "gptq": ("jquant, GPTQ", "o-", "tab:blue"),
        "gptq-short": (f"jquant, GPTQ, windows of {SHORT_WINDOW}", "D", "tab:green"),
        "dense": ("dense, 16 bits", "*", "black"),
    }
    for axis, least_bits in zip(axes, (2, 4), strict=True):
        shown = [r for r in rows if r["bits"] >= least_bits and r["calibration"] in (None, "pydoc")]
        for method, (label, style, color) in styles.items():
            points = [
                (r["megabytes"], r["perplexity"]["pydoc"]) for r in shown if r["method"] == method
            ]
            axis.plot(*np.reshape(sorted(points), (-1, 2)).T, style, color=color, label=label)
        sizes = {row["megabytes"]: row["bits"] for row in shown}
        axis.secondary_xaxis("top", xlabel="bits").set_xticks(list(sizes), list(sizes.values()))
        axis.set(xlabel="checkpoint, MB", ylabel="perplexity")
        axis.grid(alpha=0.3)
    axes[0].set_yscale("log")
    axes[1].yaxis.set_major_locator(ticker.MultipleLocator(0.5))
    axes[0].legend()
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=METHODS)
    parser.add_argument("--bits", nargs="+", type=int, default=[4, 3, 2, 8], help="of integers")
    parser.add_argument("--texts", nargs="+", choices=TEXTS, default=TEXTS, help="to calibrate on")
    parser.add_argument("--write-peer", type=pathlib.Path, help="save llmcompressor's models, only")
    parser.add_argument("--peer", type=pathlib.Path, help="score the models saved there too")
    parser.add_argument("--out", type=pathlib.Path, default=RESULTS)
    parser.add_argument("--plot", type=pathlib.Path, help="an image file to draw the results in")
    args = parser.parse_args()
    if platform.python_version() != "3.11.7":
        parser.error(f"the texts are those of CPython 3.11.7; this is {platform.python_version()}")

    dense = jquant.LanguageModel.from_pretrained(MODEL, dtype="float32")
    if args.write_peer:
        calibration = read_texts(dense)[0]
        for method, _, text in plan(args):
            if method.startswith("llmcompressor"):
                write_peer(method, calibration[text], args.write_peer / method / text)
        return
    rows = json.loads(args.out.read_text()) if args.out.exists() else []
    identify = operator.itemgetter("method", "bits", "calibration")
    for row in measure(args, dense):
        print(json.dumps(row), flush=True)
        rows = [old for old in rows if identify(old) != identify(row)] + [row]
        args.out.write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")
    if args.plot:
        plot(rows).savefig(args.plot, dpi=100)


if __name__ == "__main__":
    main()
