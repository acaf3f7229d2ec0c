"""Continue a prompt, streaming the text as it is written; or a whole file of prompts."""

import argparse
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any, get_args

import jax

from jquant import sampling
from jquant.adapters.adapter import Adapter
from jquant.cli import prompt_files
from jquant.generation.answers import Token
from jquant.generation.job import Job
from jquant.generation.limits import Limits
from jquant.generation.requests import check_max_new_tokens, check_settings
from jquant.generation.steps import steps_per_call
from jquant.language_model import LanguageModel
from jquant.models.inputs import DTYPES, check_size
from jquant.packed.checks import EncodingName
from jquant.quantization.rounding import GroupSize
from jquant.text.generation_config import PENALTIES, SETTINGS
from pallas_kernels import BITS, Implementation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    source = parser.add_mutually_exclusive_group(required=True).add_argument
    source("--prompt", metavar="TEXT", help="the text to answer or continue")
    source("--prompts", metavar="FILE", help="JSON Lines, with a request on each")
    add("--max-new-tokens", type=int, default=256, metavar="N", help="default: %(default)s")
    add("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")
    add(
        "--chat",
        action=argparse.BooleanOptionalAction,
        help="apply the chat template (default: if the model has one)",
    )

    add = parser.add_argument_group("with --prompts").add_argument
    add("--out", metavar="FILE", help="JSON Lines; an interrupted run goes on (default: stdout)")
    add("--samples", type=int, metavar="N", help="completions of each prompt (default: 1)")
    add(
        "--max-batch",
        type=int,
        metavar="N",
        help="requests that decode at once (default: 256 to 1024)",
    )
    add("--cache-tokens", type=int, metavar="N", help="tokens in their cache (default: what fits)")

    add = parser.add_argument_group("loading").add_argument
    add("--bits", type=int, choices=BITS, help="quantize a dense model's linear layers")
    add_rounding_flags(add)
    add("--activations", choices=["fp8"], help="round them too, in products with many rows")
    add("--adapter", metavar="SOURCE", help="a LoRA adapter in PEFT's format: a folder or a Hub id")
    add("--dtype", choices=DTYPES, help="default: float32 on a CPU, 16 bits on a GPU")
    add("--implementation", choices=get_args(Implementation), help="default: the fastest")

    add = parser.add_argument_group(
        "sampling", "Settings default to the model's generation_config.json."
    ).add_argument
    add("--temperature", type=float, metavar="T", help="0 takes the likeliest token")
    add("--top-k", type=int, metavar="K", help="keep the K likeliest tokens; 0 is off")
    add("--top-p", type=float, metavar="P", help="keep the likeliest tokens up to mass P; 1 is off")
    add("--min-p", type=float, metavar="P", help="keep tokens P times as likely as the best")
    add("--repetition-penalty", type=float, metavar="R", help="on any token so far; 1 is off")
    add("--presence-penalty", type=float, metavar="P", help="on a token in the answer; 0 is off")
    add("--frequency-penalty", type=float, metavar="P", help="the same, for each time it is there")
    add("--seed", type=int, default=0, metavar="S", help="default: %(default)s")


def run(args: argparse.Namespace) -> None:
    names = *SETTINGS, *PENALTIES, "max_new_tokens", "seed", "chat", "stop"
    settings = {name: value for name in names if (value := getattr(args, name)) is not None}
    # The flags are checked first, so that a mistake shows before the model is downloaded.
    check_settings(settings)
    check_max_new_tokens(args.max_new_tokens)
    sampling.key(args.seed)
    if args.prompts is not None:
        _run_file(args, settings)
        return
    for name in "out", "samples", "max_batch", "cache_tokens":
        if getattr(args, name) is not None:
            raise ValueError(f"--{name.replace('_', '-')} goes with --prompts FILE, not --prompt.")
    if not args.prompt:
        raise ValueError("The prompt is empty: give --prompt at least one character.")

    start = time.perf_counter()
    model = load_model(args, args.implementation)
    tokens = model.stream(args.prompt, **settings)
    _report_loading(model, start)
    print(_describe_speed(_print_text(tokens)), file=sys.stderr)


def _run_file(args: argparse.Namespace, flags: dict[str, Any]) -> None:
    n = 1 if args.samples is None else check_size("--samples", args.samples)
    limits = vars(Limits(args.max_batch, args.cache_tokens))
    records = prompt_files.read_requests(args.prompts)
    prompts, settings = prompt_files.arguments(records, flags)
    # Any flag that is not named here may change the text, so a resumed run must repeat it.
    harmless = "run", "prompts", "out", "samples", "implementation", *limits
    run = {k: v for k, v in vars(args).items() if k not in harmless and v is not None}
    with prompt_files.Results(args.out, records, n, run).opened() as (done, write):
        if done:
            print(f"{args.out} has {len(done)} of {n * len(records)} results.", file=sys.stderr)
        if len(done) == n * len(records):
            return
        start = time.perf_counter()
        model = load_model(args, args.implementation)
        shown = args.out is not None or not sys.stdout.isatty()
        job = Job(model.decoder, model.assets, prompts, n, **settings, **limits, progress=shown)
        _report_loading(model, start)
        start, tokens = time.perf_counter(), 0
        for request, completion in job.completions(skip=done):
            write(request, completion)
            tokens += len(completion.ids)
    rate = tokens / (time.perf_counter() - start)
    print(f"{tokens:,} new tokens, {rate:.1f} tokens/s, compiling included.", file=sys.stderr)


def _report_loading(model: LanguageModel, start: float) -> None:
    print(
        f"Loaded {model.nbytes / 1e6:,.0f} MB of weights in {time.perf_counter() - start:.1f} s; "
        f"running in {model.dtype} on {jax.local_devices()[0].device_kind}.",
        file=sys.stderr,
    )


def _print_text(tokens: Iterable[Token]) -> list[float]:
    """Returns the seconds from the start to each token."""
    start, seconds = time.perf_counter(), []
    for token in tokens:
        seconds.append(time.perf_counter() - start)
        print(token.text, end="", flush=True)
    print(flush=True)
    return seconds


def _describe_speed(seconds: list[float]) -> str:
    count = len(seconds)
    if count == 0:
        return "0 tokens."
    tokens = "1 token" if count == 1 else f"{count} tokens"
    early = 1 + steps_per_call()  # These wait for the prefill and the decode step to compile.
    if count <= early:
        return f"{tokens}, {count / seconds[-1]:.1f} tokens/s, compiling included."
    ready = seconds[early - 1]
    rate = (count - early) / (seconds[-1] - ready)
    return f"{tokens}, {rate:.1f} tokens/s; {ready:.1f} s to compile and read the prompt."


def load_model(
    args: argparse.Namespace, implementation: Implementation | None = None
) -> LanguageModel:
    """MODEL, as the flags that `generate` and `evaluate` share describe it."""
    adapter = None if args.adapter is None else Adapter.load(args.adapter)  # Its faults show first.
    model = LanguageModel.from_pretrained(
        args.model,
        bits=args.bits,
        encoding=args.encoding,
        activations=args.activations,
        group_size=args.group_size,
        embedding_bits=args.embedding_bits,
        dtype=args.dtype,
        implementation=implementation,
        revision=args.revision,
    )
    return model.with_adapter(adapter)


def add_rounding_flags(add: Callable[..., object]) -> None:
    add(
        "--encoding",
        type=str.lower,
        choices=get_args(EncodingName),
        help="what to round the linear layers to; all but int bring their own width and groups",
    )
    add("--embedding-bits", type=int, choices=BITS, help="quantize the embedding and the head")
    add(
        "--group-size",
        type=_parse_group_size,
        default="auto",
        metavar="G",
        help="inputs that share a scale, -1 for a whole row "
        "(default: the encoding's, or the largest of 128, 64 and 32 that divides every layer)",
    )


def _parse_group_size(text: str) -> GroupSize:
    if text == "auto":
        return "auto"
    if text != "-1" and not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"must be a positive integer, -1 or auto; got {text!r}")
    return int(text)
