"""Measure a model's perplexity on a text, and its distance from another model."""

import argparse
import itertools
import json

from jquant.cli.generate import add_rounding_flags, load_model
from jquant.language_model import LanguageModel
from jquant.models.inputs import DTYPES
from jquant.tasks.evaluation import evaluate, read_enough
from jquant.text.corpus import join_documents, read_documents, read_gradually
from pallas_kernels import BITS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--text", required=True, metavar="FILE", help="plain text or JSON Lines")
    add("--against", metavar="MODEL", help="also give KL divergence and top-1 agreement with this")
    add("--field", metavar="NAME", help="the JSON field that holds the text")
    add("--window", type=int, metavar="N", help="tokens in a window (default: 512)")
    add("--max-tokens", type=int, metavar="N", help="read only the first N tokens")
    add("--dtype", choices=DTYPES, help="default: float32 on a CPU, 16 bits on a GPU")
    add("--adapter", metavar="SOURCE", help="a LoRA adapter for MODEL, in PEFT's format")
    add("--json", action="store_true", help="print the results as JSON")

    add = parser.add_argument_group("rounding", "These apply to MODEL alone.").add_argument
    add("--bits", type=int, choices=BITS, help="quantize a dense model's linear layers")
    add_rounding_flags(add)
    add("--activations", choices=["fp8"], help="round them too, in products with many rows")


def run(args: argparse.Namespace) -> None:
    for flag, value in ("--window", args.window), ("--max-tokens", args.max_tokens):
        if value is not None and value < 2:
            raise ValueError(f"{flag} must be 2 or more; got {value}.")
    # The file is opened first, so that a mistake shows before the model is downloaded.
    beginnings = read_gradually(args.text, args.field)
    documents = next(beginnings) if args.max_tokens else read_documents(args.text, args.field)
    model = load_model(args)
    against = None
    if args.against is not None:
        against = LanguageModel.from_pretrained(args.against, dtype=args.dtype)
    if args.max_tokens:
        models = [model] if against is None else [model, against]
        text = read_enough(models, itertools.chain([documents], beginnings), args.max_tokens)
    else:
        text = join_documents(documents, model.assets)
    result = evaluate(
        model, [text], against=against, window=args.window, max_tokens=args.max_tokens
    )
    if args.json:
        print(json.dumps(result._asdict()))
        return
    print(f"perplexity: {result.perplexity:.4f}")
    if against is not None:
        print(f"KL divergence: {result.kl_divergence:.6f} nats")
        print(f"top-1 agreement: {result.top1_agreement:.2%}")
        print(f"reference perplexity: {result.against_perplexity:.4f}")
    print(f"tokens predicted: {result.tokens}")
