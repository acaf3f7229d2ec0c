"""Quantize a dense model, by rounding or with GPTQ, and save it."""

import argparse
import dataclasses
import sys
import time
import warnings

import jax
import jax.numpy as jnp

from jquant.checkpoint import check_output
from jquant.checkpoint.container import Checkpoint
from jquant.checkpoint.placement import Placement
from jquant.checkpoint.writer import save
from jquant.cli.convert import print_advice
from jquant.cli.generate import add_rounding_flags
from jquant.formats.registry import FORMATS
from jquant.language_model import LanguageModel
from jquant.models.calibration import BlockReport
from jquant.models.inputs import DTYPES
from jquant.models.loading import StoredModel
from jquant.models.spec import HEAD, ModelSpec
from jquant.quantization.recipe import Recipe
from jquant.quantization.rounding import settle_scheme
from jquant.quantization.solver import check_damping
from jquant.tasks.quantizer import quantize_model
from jquant.tasks.windows import calibration_windows, check_window
from jquant.text.corpus import join_documents, read_documents
from pallas_kernels import BITS

_GPTQ_FLAGS = ("calibration", "field", "samples", "window", "seed", "damping", "dtype")
_ANY_SCALES = ("jquant", "compressed-tensors")  # The other formats hold float16 scales only.
_DEFAULT_FORMATS = {"int": "gptq", "nf4": "jquant"}  # The others' is compressed-tensors.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("out", metavar="OUT", help="the folder to write")
    add(
        "--method",
        type=str.lower,
        choices=("rtn", "gptq"),
        help="round to nearest, or calibrate (default: gptq with --calibration, else rtn)",
    )
    add("--bits", type=int, choices=BITS, help="default: 4, or the encoding's own")
    add_rounding_flags(add)
    add("--symmetric", action="store_true", help="fix the zero points, as some engines require")
    add(
        "--format",
        type=str.lower,
        choices=FORMATS,
        help="default: gptq; compressed-tensors for fp8, nvfp4 and mxfp4; jquant for nf4",
    )

    add = parser.add_argument_group("gptq").add_argument
    add("--calibration", metavar="FILE", help="text or JSON Lines (default: the model writes it)")
    add("--field", metavar="NAME", help="the JSON field that holds the text")
    add("--samples", type=int, metavar="N", help="the most windows (default: 128; a CPU writes 16)")
    add("--window", type=int, metavar="N", help="tokens in a window (default: 512)")
    add("--seed", type=int, metavar="S", help="for the text that the model writes (default: 0)")
    add("--damping", type=float, metavar="D", help="default: by the number of tokens")
    add("--dtype", choices=DTYPES, help="default: float32 on a CPU, the model's own on a GPU")


def run(args: argparse.Namespace) -> None:
    start = time.perf_counter()
    method = args.method or ("rtn" if args.calibration is None else "gptq")
    args.encoding = args.encoding or "int"
    args.format = args.format or _DEFAULT_FORMATS.get(args.encoding, "compressed-tensors")
    args.bits, _ = settle_scheme(args.encoding, args.bits, args.group_size)
    _check_flags(args, method)
    documents = None if args.calibration is None else read_documents(args.calibration, args.field)
    stored = StoredModel(args.model, args.revision)
    if stored.format is not None:
        raise ValueError(
            f"{args.model} is already quantized (its format is {stored.format.name}). Start from "
            "the dense model, or change the format alone with `jquant convert`."
        )
    settings = args.bits, args.embedding_bits, args.group_size, args.symmetric
    recipe = Recipe(*settings, args.format not in _ANY_SCALES, args.encoding)
    recipe = stored.spec.settle(recipe)

    if method == "rtn":
        if args.encoding != "int":
            _check_format(stored.spec, recipe, args.format)
        model = _load(stored, recipe, "float32")
    else:
        text = None if documents is None else join_documents(documents, stored.assets)
        check_window(args.window, stored.spec)
        _check_format(stored.spec, recipe, args.format)
        dense = _load(stored, Recipe(None, None, None), _dtype(stored.spec, args))
        model = _calibrate(dense, text, args)
    own = model.to_checkpoint()  # Its home tools need the rest too, such as a vision tower.
    whole = Checkpoint({**stored.unused_tensors(), **own}, own.config, own.files)
    save(whole, args.out, format=args.format)
    kind = f"{args.bits}-bit" if args.encoding == "int" else args.encoding.upper()
    _say(f"Saved {kind} weights as {args.format} in {time.perf_counter() - start:.0f} s.")
    print_advice(args.out)
    print(args.out)


def _check_flags(args: argparse.Namespace, method: str) -> None:
    """A mistake in a flag should not cost a download."""
    given = [flag for flag in _GPTQ_FLAGS if getattr(args, flag) is not None]
    if method == "rtn" and given:
        raise ValueError(f"--{given[0]} has no effect on rounding: give --method gptq too.")
    if args.field is not None and args.calibration is None:
        raise ValueError("--field names a part of the --calibration file, but none was given.")
    if args.samples is not None and args.samples < 1:
        raise ValueError(f"--samples must be a positive integer; got {args.samples}.")
    check_damping(args.damping)
    check_output(args.model, args.out, args.format, revision=args.revision)


def _dtype(spec: ModelSpec, args: argparse.Namespace) -> str:
    """By default one that holds the weights exactly, since those that stay dense are saved."""
    stored = spec.stored_dtype if jax.default_backend() != "cpu" else None
    return args.dtype or (stored if stored in DTYPES else "float32")


def _load(stored: StoredModel, recipe: Recipe, dtype: str) -> LanguageModel:
    return LanguageModel(stored.load(recipe, dtype, False, Placement()), stored.assets)


def _check_format(spec: ModelSpec, recipe: Recipe, format: str) -> None:
    """Refuses before the work what the format would refuse after it."""
    one_block = dataclasses.replace(spec, blocks=spec.blocks[:1])
    stand_ins = {  # One expert stands for a stack.
        name: recipe.round(name, row.role, jnp.zeros(row.shape[-2:], jnp.float16))
        for name, row in one_block.tensors().items()
        if recipe.bits_for(row.role) and not (name == HEAD and spec.tied)
    }
    with warnings.catch_warnings(action="ignore"):
        FORMATS[format].for_weights(stand_ins, None)


def _calibrate(model: LanguageModel, text: str | None, args: argparse.Namespace) -> LanguageModel:
    source = None if text is None else [text]
    windows = calibration_windows(model, source, args.samples, args.window, args.seed or 0)
    _say(
        f"Calibrating on {windows.tokens:,} tokens in {len(windows.ids)} windows, in {model.dtype} "
        f"on {jax.local_devices()[0].device_kind}. Relative errors:"
    )
    start, total = time.perf_counter(), model.config.layers

    def show(report: BlockReport) -> None:
        errors = "  ".join(
            f"{name.removesuffix('_proj')} {error:5.1%}"
            for name, error in report.layer_errors.items()
        )
        _say(
            f"block {report.block + 1:{len(str(total))}}/{total}  {errors}  "
            f"| output {report.output_error:5.1%}  {time.perf_counter() - start:4.0f} s"
        )

    own_scales = args.format in _ANY_SCALES and model.config.stored_dtype == "bfloat16"
    return quantize_model(
        model,
        [ids[mask] for ids, mask in zip(*windows, strict=True)],
        bits=args.bits,
        encoding=args.encoding,
        group_size=args.group_size,
        symmetric=args.symmetric,
        embedding_bits=args.embedding_bits,
        damping=args.damping,
        scale_dtype=jnp.bfloat16 if own_scales else jnp.float16,
        on_block=show,
    )


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
