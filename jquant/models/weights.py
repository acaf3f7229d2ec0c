"""Between a checkpoint's tensors, by their torch names, and a `Decoder`."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jquant.array import QuantizedArray
from jquant.formats.activation_scales import is_activation_scale
from jquant.formats.survey import is_transposed_embedding
from jquant.layers.linear import Linear, Matrix
from jquant.layers.module import Block, Module
from jquant.models import rearranging
from jquant.models.decoder import Decoder, LayerEmbeddingDecoder
from jquant.models.joining import Modules, to_block, to_modules
from jquant.models.spec import EMBEDDING, HEAD, NORM, ModelSpec

_FLOAT_TYPES = ("float16", "bfloat16", "float32")


def build_decoder(
    spec: ModelSpec,
    tensors: Iterable[tuple[str, Matrix]],
    dtype: DTypeLike,
    convert: Callable[[str, Matrix], Matrix],
) -> Decoder:
    """Checks that `tensors`, named as in the spec's table, make a whole model, and arranges them.

    Each goes through ``convert(name, tensor)`` as it arrives, so that only the results are held.
    Those that are dense are cast to `dtype`.
    """
    table, found = spec.tensors(), {}
    for name, tensor in tensors:
        if name in found:
            raise ValueError(f"The checkpoint holds {name} twice: alone and in a fused tensor.")
        if name not in table:
            _check_unused(name, tensor, table, spec)
            continue
        rearranging.check_tensor(spec.naming.write(name), tensor, table[name].shape)
        if isinstance(tensor, QuantizedArray) and is_transposed_embedding(name, tensor):
            tensor = tensor.dequantize(jnp.float32)  # A lookup cannot read it by columns.
        tensor, own = convert(name, tensor), jnp.float32 if table[name].float32 else dtype
        found[name] = tensor if isinstance(tensor, QuantizedArray) else jnp.asarray(tensor, own)
    if spec.tied:
        _tie(found)
    if missing := [n for n in table if n not in found and not (spec.tied and n == HEAD)]:
        more = f" and {len(missing) - 3} more" if len(missing) > 3 else ""
        raise ValueError(
            f"The checkpoint lacks {', '.join(map(spec.naming.write, missing[:3]))}{more}, which "
            f"the {spec.model_type} model in its config.json needs."
        )
    blocks = tuple(
        to_block(_pop_modules(found, spec.prefix(layer), block.modules().values()), block)
        for layer, block in enumerate(spec.blocks)
    )
    fields = found[EMBEDDING], blocks, jnp.asarray(found[NORM]), found.get(HEAD), spec, None
    if spec.layer_embeddings is None:
        return Decoder(*fields)
    modules = _pop_modules(found, "model.", spec.layer_embeddings.modules())
    return LayerEmbeddingDecoder(*fields, layer_embeddings=Block(**modules))


def named_tensors(decoder: Decoder) -> dict[str, Matrix]:
    """The decoder's weights as its family's files name them. A tied head has no entry."""
    if decoder.has_adapter:
        raise ValueError(
            "A checkpoint cannot hold this model's adapter. Save that with adapter.save, and the "
            "rest from model.with_adapter(None); or use merge_adapter on a dense model."
        )
    spec = decoder.spec
    tensors = {EMBEDDING: decoder.embedding, NORM: decoder.norm, HEAD: decoder.head}

    def add(prefix: str, modules: Iterable[Module], values: Modules) -> None:
        for module in modules:
            pair = values[module.name] if module.is_linear else (values[module.name], None)
            tensors.update(zip(module.tensor_names(prefix), pair, strict=True))

    if isinstance(decoder, LayerEmbeddingDecoder) and spec.layer_embeddings is not None:
        add("model.", spec.layer_embeddings.modules(), vars(decoder.layer_embeddings))
    for layer, (block, own) in enumerate(zip(decoder.blocks, spec.blocks, strict=True)):
        add(spec.prefix(layer), own.modules().values(), to_modules(block, own))
    return rearranging.to_stored(spec, {n: t for n, t in tensors.items() if t is not None})


def as_stored(tensor: Matrix, spec: ModelSpec) -> Matrix:
    """A dense tensor back in the dtype that the config names, if that changes no value."""
    if isinstance(tensor, QuantizedArray) or spec.stored_dtype not in _FLOAT_TYPES:
        return tensor
    narrowed = tensor.astype(spec.stored_dtype)
    return narrowed if jnp.array_equal(narrowed.astype(tensor.dtype), tensor) else tensor


def _pop_modules(found: dict[str, Matrix], prefix: str, modules: Iterable[Module]) -> Modules:
    """Takes their tensors out of `found`, so that those that get joined are not held twice."""
    values: dict[str, Any] = {}
    for module in modules:
        weight, bias = module.tensor_names(prefix)
        layer = Linear(found.pop(weight), jnp.asarray(found.pop(bias)) if module.bias else None)
        values[module.name] = layer if module.is_linear else layer.weight
    return values


def _check_unused(name: str, tensor: Matrix, table: Mapping[str, Module], spec: ModelSpec) -> None:
    """Refuses a tensor that the model has no place for, unless it cannot affect the logits."""
    # Old transformers saved the rope's table. Stored scales for activations are not applied.
    if name.endswith("rotary_emb.inv_freq") or is_activation_scale(name):
        return
    # AutoGPTQ stores a zero bias for every quantized module.
    weight = name.removesuffix("bias") + "weight"
    is_bias = name.endswith(".bias") and (
        weight in table or ".experts." in name or spec.naming.fused
    )
    if is_bias and not np.asarray(tensor).any():
        return
    if name.startswith(("model.", "lm_head.")):
        stored, remark = spec.naming.write(name), ", and this bias is not zero" * is_bias
        raise ValueError(
            f"The checkpoint holds {stored}, but the {spec.model_type} model in its config.json "
            f"has no such tensor{remark}. "
            "Ignoring it would give wrong logits: check that the config belongs to these weights."
        )
    warnings.warn(f"{name} is no part of a {spec.model_type} model; ignored.", stacklevel=2)


def _tie(found: dict[str, Matrix]) -> None:
    """Keeps one copy of a tied table. A stored head that differs from it is used as stored."""
    if HEAD in found and (EMBEDDING not in found or _equal(found[EMBEDDING], found[HEAD])):
        found[EMBEDDING] = found.pop(HEAD)


def _equal(a: Matrix, b: Matrix) -> bool:
    if jax.tree.structure(a) != jax.tree.structure(b):  # type: ignore[operator]
        return False
    return jax.tree.all(jax.tree.map(lambda x, y: bool(jnp.array_equal(x, y)), a, b))
