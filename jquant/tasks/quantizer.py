"""Quantizing a whole language model with GPTQ."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jquant.array import QuantizedArray
from jquant.language_model import LanguageModel
from jquant.layers.linear import Matrix
from jquant.models.calibration import BlockReport, calibrate
from jquant.models.decoder import Decoder
from jquant.quantization.recipe import GroupSize, Recipe, auto_group_size
from jquant.quantization.rounding import quantize
from jquant.quantization.solver import Scheme, check_damping
from jquant.tasks.windows import calibration_windows


def quantize_model(
    model: LanguageModel,
    calibration: Any = None,
    *,
    bits: int = 4,
    group_size: GroupSize = "auto",
    symmetric: bool = False,
    embedding_bits: int | None = None,
    samples: int | None = None,
    window: int | None = None,
    seed: int = 0,
    act_order: bool = True,
    static_groups: bool = True,
    damping: float | None = None,
    scale_dtype: DTypeLike = jnp.float16,
    on_block: Callable[[BlockReport], None] | None = None,
) -> LanguageModel:
    """A copy of a dense model, with its linear layers quantized by GPTQ.

    Args:
        model: It is left as it is. Activations are computed in its dtype.
        calibration: A text, a list of texts, the `pathlib.Path` of a text or JSON Lines file, or
            token ids: one sequence, or a row for each window. With None, the model writes its own.
        bits, group_size: As for `LanguageModel.from_pretrained`.
        symmetric: As for `jquant.quantize`.
        embedding_bits: Rounds the embedding and the head, which otherwise stay dense.
        samples: The most windows to use, evenly spaced. By default 128 of a text and all of token
            ids; a model writes 128, or 16 on a CPU.
        window: Tokens in a window; by default 512, or a row of token ids.
        seed: For the text that the model writes.
        act_order, static_groups, damping: As for `jquant.quantize_gptq`.
        scale_dtype: float16, which every format holds, or bfloat16.
        on_block: Called with each block's errors as soon as it is done.
    """
    _check_dense(model)
    Recipe(bits, embedding_bits, group_size)  # Checks them.
    check_damping(damping)
    if (scale_dtype := jnp.dtype(scale_dtype)) not in (jnp.float16, jnp.bfloat16):
        raise ValueError(f"scale_dtype must be float16 or bfloat16; got {scale_dtype}.")
    size = auto_group_size(model.config) if group_size == "auto" else group_size
    scheme = Scheme(bits, size, bool(symmetric), bool(act_order), bool(static_groups), scale_dtype)
    windows = calibration_windows(model, calibration, samples, window, seed)
    if windows.tokens < (widest := max(model.config.hidden_size, model.config.intermediate_size)):
        warnings.warn(
            f"The calibration text has only {windows.tokens} tokens, for layers with up to "
            f"{widest} inputs, so the result will be little better than rounding. Give more text.",
            stacklevel=2,
        )

    start, blocks = _round_tables(model.decoder, embedding_bits, scheme), []
    for block, report in calibrate(model.decoder, start, windows, scheme, damping):
        blocks.append(block)
        if on_block is not None:
            on_block(report)
    return dataclasses.replace(model, decoder=dataclasses.replace(start, blocks=tuple(blocks)))


def _check_dense(model: LanguageModel) -> None:
    if not isinstance(model, LanguageModel):
        raise TypeError(
            f"model must be a LanguageModel; got {type(model).__name__}. "
            "Load one with jquant.LanguageModel.from_pretrained."
        )
    for tensor in jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, QuantizedArray)):
        if isinstance(tensor, QuantizedArray):
            raise ValueError(
                f"The model is already quantized (it has weights of {tensor.bits} bits). "
                "Start from the dense model."
            )


def _round_tables(decoder: Decoder, bits: int | None, scheme: Scheme) -> Decoder:
    if bits is None:
        return decoder

    def rounded(table: Matrix) -> QuantizedArray:
        # `quantize` takes its scales' type from the weight's.
        dense = jnp.asarray(
            table, jnp.bfloat16 if scheme.scale_dtype == jnp.bfloat16 else "float32"
        )
        return quantize(dense, bits=bits, group_size=scheme.group_size, symmetric=scheme.symmetric)

    head = None if decoder.head is None else rounded(decoder.head)
    return dataclasses.replace(decoder, embedding=rounded(decoder.embedding), head=head)
