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
from jquant.models.calibration import BlockReport, calibrate
from jquant.models.decoder import Decoder, LayerEmbeddingDecoder
from jquant.models.spec import EMBEDDING, HEAD
from jquant.packed import checks
from jquant.packed.checks import EncodingName
from jquant.quantization.recipe import Recipe
from jquant.quantization.rounding import GroupSize, settle_scheme
from jquant.quantization.solver import Scheme, check_damping
from jquant.tasks.windows import calibration_windows

_BATCH_TOKENS = 2048


def quantize_model(
    model: LanguageModel,
    calibration: Any = None,
    *,
    bits: int | None = None,
    group_size: GroupSize = "auto",
    symmetric: bool = False,
    encoding: EncodingName = "int",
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
        group_size: As for `LanguageModel.from_pretrained`.
        bits, symmetric, encoding: As for `jquant.quantize`.
        embedding_bits: Rounds the embedding and the head, which otherwise stay dense.
        samples: The most windows to use, evenly spaced. By default 128 of a text and all of token
            ids; a model writes 128, or 16 on a CPU.
        window: Tokens in a window; by default 512, or a row of token ids.
        seed: For the text that the model writes.
        act_order, static_groups, damping: As for `jquant.quantize_gptq`.
        scale_dtype: float16, which every format holds, or bfloat16. For integers and NF4.
        on_block: Called with each block's errors as soon as it is done.
    """
    _check_dense(model)
    bits, _ = settle_scheme(encoding, bits, group_size)
    recipe = Recipe(bits, embedding_bits, group_size, symmetric, encoding=encoding)
    recipe = model.config.settle(recipe)
    check_damping(damping)
    if (scale_dtype := jnp.dtype(scale_dtype)) not in (jnp.float16, jnp.bfloat16):
        raise ValueError(f"scale_dtype must be float16 or bfloat16; got {scale_dtype}.")
    size = checks.check_group_size(recipe.group_size)
    flags = bool(symmetric), bool(act_order), bool(static_groups)
    scheme = Scheme(bits, size, *flags, scale_dtype, encoding)
    windows = calibration_windows(model, calibration, samples, window, seed)
    widest = max(row.shape[-1] for row in model.config.tensors().values() if row.role == "linear")
    if windows.tokens < widest:
        warnings.warn(
            f"The calibration text has only {windows.tokens} tokens, for layers with up to "
            f"{widest} inputs, so the result will be little better than rounding. Give more text.",
            stacklevel=2,
        )

    batches = list(windows.batches(max(1, _BATCH_TOKENS // windows.ids.shape[1])))
    start, blocks = _round_embeddings(model.decoder, recipe, scale_dtype), []
    for block, report in calibrate(model.decoder, start, batches, scheme, damping):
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
    if model.decoder.has_adapter:
        raise ValueError("The model has an adapter: use merge_adapter first, or add it afterwards.")
    for tensor in jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, QuantizedArray)):
        if isinstance(tensor, QuantizedArray):
            raise ValueError(
                f"The model is already quantized (it has weights of {tensor.bits} bits). "
                "Start from the dense model."
            )


def _round_embeddings(decoder: Decoder, recipe: Recipe, scale_dtype: DTypeLike) -> Decoder:
    if recipe.embedding_bits is None:
        return decoder
    # Rounding takes its scales' type from the weight's.
    dtype = jnp.bfloat16 if scale_dtype == jnp.bfloat16 else jnp.float32

    def rounded(name: str, table: Any) -> Any:
        return None if table is None else recipe.round(name, "embedding", jnp.asarray(table, dtype))

    if isinstance(decoder, LayerEmbeddingDecoder):
        table = rounded("embed_tokens_per_layer", decoder.layer_embeddings.embed_tokens_per_layer)
        more = decoder.layer_embeddings._replace(embed_tokens_per_layer=table)
        decoder = dataclasses.replace(decoder, layer_embeddings=more)
    embedding, head = rounded(EMBEDDING, decoder.embedding), rounded(HEAD, decoder.head)
    return dataclasses.replace(decoder, embedding=embedding, head=head)
