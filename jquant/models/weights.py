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
from jquant.models.decoder import Decoder
from jquant.models.joining import Modules, to_block, to_modules
from jquant.models.spec import EMBEDDING, HEAD, NORM, ModelSpec

_FLOAT_TYPES = ("float16", "bfloat16", "float32")


def build_decoder(
    spec: ModelSpec,
    tensors: Iterable[tuple[str, Matrix]],
    dtype: DTypeLike,
    convert: Callable[[str, Matrix], Matrix],
) -> Decoder:
    """Checks that `tensors` make a whole model of this architecture, and arranges them.

    Each goes through ``convert(name, tensor)`` as it arrives, so that only the results are held.
    Those that are dense are cast to `dtype`.
    """
    shapes, found = {name: row.shape for name, row in spec.tensors().items()}, {}
    for stored_name, tensor in tensors:
        if (name := spec.full_name(stored_name)) in found:
            raise ValueError(f"The checkpoint holds {name} twice: with and without 'model.'.")
        if name not in shapes:
            _check_unused(name, tensor, shapes, spec)
            continue
        _check_tensor(name, tensor, shapes[name])
        if isinstance(tensor, QuantizedArray) and is_transposed_embedding(name, tensor):
            tensor = tensor.dequantize(jnp.float32)  # A lookup cannot read it by columns.
        tensor = convert(name, tensor)
        found[name] = tensor if isinstance(tensor, QuantizedArray) else jnp.asarray(tensor, dtype)
    if spec.tied:
        _tie(found)
    if missing := [n for n in shapes if n not in found and not (spec.tied and n == HEAD)]:
        more = f" and {len(missing) - 3} more" if len(missing) > 3 else ""
        raise ValueError(
            f"The checkpoint lacks {', '.join(missing[:3])}{more}, which the "
            f"{spec.model_type} model in its config.json needs."
        )
    blocks = tuple(to_block(_pop_block(found, spec, i), b) for i, b in enumerate(spec.blocks))
    return Decoder(found[EMBEDDING], blocks, jnp.asarray(found[NORM]), found.get(HEAD), spec, None)


def named_tensors(decoder: Decoder) -> dict[str, Matrix]:
    """The decoder's weights by their torch names. A tied head has no entry."""
    tensors = {EMBEDDING: decoder.embedding, NORM: decoder.norm, HEAD: decoder.head}
    for layer, (block, spec) in enumerate(zip(decoder.blocks, decoder.spec.blocks, strict=True)):
        modules = to_modules(block, spec).values()
        for module, value in zip(spec.modules().values(), modules, strict=True):
            path = decoder.spec.path(layer, module)
            pair = value if isinstance(value, Linear) else (value, None)
            tensors[f"{path}.weight"], tensors[f"{path}.bias"] = pair
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def as_stored(tensor: Matrix, spec: ModelSpec) -> Matrix:
    """A dense tensor back in the dtype that the config names, if that changes no value."""
    if isinstance(tensor, QuantizedArray) or spec.stored_dtype not in _FLOAT_TYPES:
        return tensor
    narrowed = tensor.astype(spec.stored_dtype)
    return narrowed if jnp.array_equal(narrowed.astype(tensor.dtype), tensor) else tensor


def _pop_block(found: dict[str, Matrix], spec: ModelSpec, layer: int) -> Modules:
    """Takes a block's tensors out of `found`, so that those that get joined are not held twice."""
    modules: dict[str, Any] = {}
    for name, module in spec.blocks[layer].modules().items():
        path = spec.path(layer, module)
        weight, bias = found.pop(f"{path}.weight"), found.pop(f"{path}.bias", None)
        bias = None if bias is None else jnp.asarray(bias)
        modules[name] = Linear(weight, bias) if module.role == "linear" else weight
    return modules


def _check_tensor(name: str, tensor: Matrix, shape: tuple[int, ...]) -> None:
    if tuple(tensor.shape) != shape:
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}, but config.json calls for {list(shape)}."
        )
    if not jnp.issubdtype(tensor.dtype, jnp.floating) or tensor.dtype.itemsize < 2:
        raise TypeError(f"{name} must be float16, bfloat16 or float32; got {tensor.dtype}.")


def _check_unused(
    name: str, tensor: Matrix, shapes: Mapping[str, tuple[int, ...]], spec: ModelSpec
) -> None:
    """Refuses a tensor that the model has no place for, unless it cannot affect the logits."""
    # Old transformers saved the rope's table. Stored scales for activations are not applied.
    if name.endswith("rotary_emb.inv_freq") or is_activation_scale(name):
        return
    # AutoGPTQ stores a zero bias for every quantized module.
    is_bias = name.endswith(".bias") and name.removesuffix("bias") + "weight" in shapes
    if is_bias and not np.asarray(tensor).any():
        return
    if name.startswith(("model.", "lm_head.")):
        raise ValueError(
            f"The checkpoint holds {name}, but the {spec.model_type} model in its config.json "
            f"has no such tensor{', and this bias is not zero' if is_bias else ''}. "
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
