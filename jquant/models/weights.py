"""Between a checkpoint's tensors, by their torch names, and a `Decoder`."""

import warnings
from collections.abc import Callable, Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jquant.array import QuantizedArray
from jquant.layers.linear import Linear, Matrix
from jquant.models.assembly import Modules, assemble, take_apart
from jquant.models.config import Config
from jquant.models.decoder import Decoder

EMBEDDING, NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"
_FLOAT_TYPES = ("float16", "bfloat16", "float32")


def module_path(layer: int, field: str) -> str:
    """The torch path of one of a layer's modules, such as ``model.layers.0.mlp.up_proj``."""
    if field.endswith("layernorm"):
        return f"model.layers.{layer}.{field}"
    parent = "mlp" if field in ("gate_proj", "up_proj", "down_proj") else "self_attn"
    return f"model.layers.{layer}.{parent}.{field}"


def expected_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    """Every tensor of the architecture, with a head even if it is tied."""
    table = (config.vocab_size, config.hidden_size)
    shapes: dict[str, tuple[int, ...]] = {EMBEDDING: table, NORM: table[1:], HEAD: table}
    for layer in range(config.layers):
        for field, shape in _module_shapes(config).items():
            shapes[f"{module_path(layer, field)}.weight"] = shape
            if field in config.biased:
                shapes[f"{module_path(layer, field)}.bias"] = shape[:1]
    return shapes


def _module_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    hidden, wide = config.hidden_size, config.intermediate_size
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
    block: dict[str, tuple[int, ...]] = {
        "input_layernorm": (hidden,),
        "q_proj": (queries, hidden),
        "k_proj": (keys, hidden),
        "v_proj": (keys, hidden),
        "o_proj": (hidden, queries),
        "post_attention_layernorm": (hidden,),
        "gate_proj": (wide, hidden),
        "up_proj": (wide, hidden),
        "down_proj": (hidden, wide),
    }
    if config.qk_norm:
        block |= {"q_norm": (config.head_dim,), "k_norm": (config.head_dim,)}
    return block


def build_decoder(
    config: Config,
    tensors: Iterable[tuple[str, Matrix]],
    dtype: DTypeLike,
    convert: Callable[[str, Matrix], Matrix],
) -> Decoder:
    """Checks that `tensors` make a whole model of this architecture, and arranges them.

    Each goes through ``convert(name, tensor)`` as it arrives, so that only the results are held.
    Those that are dense are cast to `dtype`.
    """
    shapes, found = expected_shapes(config), {}
    for name, tensor in tensors:
        if name not in shapes:
            _check_unused(name, tensor, shapes, config)
            continue
        _check_tensor(name, tensor, shapes[name])
        tensor = convert(name, tensor)
        found[name] = tensor if isinstance(tensor, QuantizedArray) else jnp.asarray(tensor, dtype)
    if config.tied:
        _tie(found)
    if missing := [n for n in shapes if n not in found and not (config.tied and n == HEAD)]:
        more = f" and {len(missing) - 3} more" if len(missing) > 3 else ""
        raise ValueError(
            f"The checkpoint lacks {', '.join(missing[:3])}{more}, which the "
            f"{config.model_type} model in its config.json needs."
        )
    blocks = tuple(assemble(_pop_layer(found, config, i)) for i in range(config.layers))
    return Decoder(
        found[EMBEDDING], blocks, jnp.asarray(found[NORM]), found.get(HEAD), config, None
    )


def named_tensors(decoder: Decoder) -> dict[str, Matrix]:
    """The decoder's weights by their torch names. A tied head has no entry."""
    tensors = {EMBEDDING: decoder.embedding, NORM: decoder.norm, HEAD: decoder.head}
    for layer, block in enumerate(decoder.blocks):
        for field, value in take_apart(block, decoder.config).items():
            path = module_path(layer, field)
            pair = value if isinstance(value, Linear) else (value, None)
            tensors[f"{path}.weight"], tensors[f"{path}.bias"] = pair
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def as_stored(tensor: Matrix, config: Config) -> Matrix:
    """A dense tensor back in the dtype that the config names, if that changes no value."""
    if isinstance(tensor, QuantizedArray) or config.stored_dtype not in _FLOAT_TYPES:
        return tensor
    narrowed = tensor.astype(config.stored_dtype)
    return narrowed if jnp.array_equal(narrowed.astype(tensor.dtype), tensor) else tensor


def _pop_layer(found: dict[str, Matrix], config: Config, layer: int) -> Modules:
    """Takes a layer's tensors out of `found`, so that those that get joined are not held twice."""

    def pop(field: str) -> Linear | Matrix:
        path = module_path(layer, field)
        weight, bias = found.pop(f"{path}.weight"), found.pop(f"{path}.bias", None)
        if not field.endswith("_proj"):
            return weight
        return Linear(weight, None if bias is None else jnp.asarray(bias))

    return {field: pop(field) for field in _module_shapes(config)}


def _check_tensor(name: str, tensor: Matrix, shape: tuple[int, ...]) -> None:
    if tuple(tensor.shape) != shape:
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}, but config.json calls for {list(shape)}."
        )
    if not jnp.issubdtype(tensor.dtype, jnp.floating) or tensor.dtype.itemsize < 2:
        raise TypeError(f"{name} must be float16, bfloat16 or float32; got {tensor.dtype}.")


def _check_unused(
    name: str, tensor: Matrix, shapes: Mapping[str, tuple[int, ...]], config: Config
) -> None:
    """Refuses a tensor that the model has no place for, unless it cannot affect the logits."""
    if name.endswith("rotary_emb.inv_freq"):  # Old transformers saved this table.
        return
    # AutoGPTQ stores a zero bias for every quantized module.
    is_bias = name.endswith(".bias") and name.removesuffix("bias") + "weight" in shapes
    if is_bias and not np.asarray(tensor).any():
        return
    if name.startswith(("model.", "lm_head.")):
        raise ValueError(
            f"The checkpoint holds {name}, but the {config.model_type} model in its config.json "
            f"has no such tensor{', and this bias is not zero' if is_bias else ''}. "
            "Ignoring it would give wrong logits: check that the config belongs to these weights."
        )
    warnings.warn(f"{name} is no part of a {config.model_type} model; ignored.", stacklevel=2)


def _tie(found: dict[str, Matrix]) -> None:
    """Keeps one copy of a tied table. A stored head that differs from it is used as stored."""
    if HEAD in found and (EMBEDDING not in found or _equal(found[EMBEDDING], found[HEAD])):
        found[EMBEDDING] = found.pop(HEAD)


def _equal(a: Matrix, b: Matrix) -> bool:
    if jax.tree.structure(a) != jax.tree.structure(b):  # type: ignore[operator]
        return False
    return jax.tree.all(jax.tree.map(lambda x, y: bool(jnp.array_equal(x, y)), a, b))
