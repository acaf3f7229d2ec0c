"""Checks on the arguments of a model's methods. Values are checked only where they are concrete."""

import collections
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jquant.layers.cache import LayerCache
from jquant.models.cache import KVCache
from jquant.models.decoder import Decoder
from jquant.models.spec import ModelSpec
from pallas_kernels import AnyArray, as_array, check_floats, check_shape, is_integer, is_traced

DTYPES = ("float32", "bfloat16", "float16")


def check_dtype(dtype: Any) -> np.dtype:
    try:
        name = jnp.dtype(dtype).name
    except TypeError:
        name = repr(dtype)
    if name not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}; got {name}.")
    return jnp.dtype(name)


def default_dtype(spec: ModelSpec) -> np.dtype:
    """float32 on a CPU, where 16-bit arithmetic is slow; elsewhere the model's own 16-bit type."""
    if jax.default_backend() == "cpu":
        return jnp.dtype("float32")
    is_float16 = spec.stored_dtype == "float16" and not spec.overflows_float16
    return jnp.dtype("float16" if is_float16 else "bfloat16")


def check_size(name: str, value: Any) -> int:
    if not is_integer(value) or value < 1:
        raise ValueError(f"{name} must be a positive integer; got {value!r}.")
    return int(value)


def check_tokens(input_ids: Any, attention_mask: Any, spec: ModelSpec) -> tuple[Any, Any]:
    """The ids as int32 and the mask, if any, as bool."""
    ids = _as_array("input_ids", input_ids)
    if ids.ndim != 2 or ids.size == 0:
        hint = " For one sequence, pass input_ids[None]." if ids.ndim == 1 and ids.size else ""
        raise ValueError(
            f"input_ids must have shape [batch, time], not empty; got {list(ids.shape)}.{hint}"
        )
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"input_ids must be integers; got {ids.dtype}.")
    mask = None if attention_mask is None else _check_mask(attention_mask, ids.shape)
    if not is_traced(ids) and not is_traced(mask):
        used = np.asarray(ids) if mask is None else np.asarray(ids)[np.asarray(mask)]
        if (wrong := used[(used < 0) | (used >= spec.vocab_size)]).size:
            raise ValueError(
                f"input_ids holds {wrong[0]}, outside the vocabulary of {spec.vocab_size}."
            )
    return ids.astype(np.int32), mask


def check_like(name: str, value: Any, ids: AnyArray) -> Any:
    """An integer for each token."""
    array = _as_array(name, value)
    check_shape(name, array, ids.shape, "[batch, time]")
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must be integers; got {array.dtype}.")
    return array.astype(np.int32)


def check_labels(labels: Any, ids: AnyArray, spec: ModelSpec) -> Any:
    labels = check_like("labels", labels, ids)
    if not is_traced(labels) and (most := np.max(labels)) >= spec.vocab_size:
        raise ValueError(f"labels holds {most}, outside the vocabulary of {spec.vocab_size}.")
    return labels


def check_embeds(inputs_embeds: Any, with_ids: bool, spec: ModelSpec) -> jax.Array:
    if with_ids != (spec.layer_embeddings is not None):
        raise ValueError(
            "Give input_ids or inputs_embeds, not both."
            if with_ids
            else "This model has embeddings for each layer too, so give input_ids as well."
        )
    embeds = jnp.asarray(inputs_embeds)
    if embeds.ndim != 3 or embeds.shape[2] != spec.hidden_size:
        raise ValueError(
            f"inputs_embeds must be [batch, time, {spec.hidden_size}]; got {list(embeds.shape)}."
        )
    check_floats("inputs_embeds", embeds)
    return embeds


def check_cache(cache: Any, decoder: Decoder, shape: tuple[int, ...], mask: Any) -> None:
    """Checks that `cache` is this model's, and has room for ids of this shape."""
    if not isinstance(cache, KVCache):
        raise TypeError(f"cache must come from model.init_cache; got {type(cache).__name__}.")
    (batch, time), wanted = shape, decoder.cache_shapes(cache.batch, cache.max_length)
    if (found := _describe(cache.layers)) != _describe(wanted):
        raise ValueError(
            f"The cache is another model's: it holds {found}, not {_describe(wanted)}. "
            "Make one with this model's init_cache."
        )
    if cache.batch != batch:
        raise ValueError(f"input_ids has a batch of {batch}, but the cache has {cache.batch}.")
    if is_traced(mask):
        return
    held = 0 if is_traced(cache.lengths) else np.asarray(cache.lengths)
    needed = np.max(held + (time if mask is None else np.asarray(mask).sum(axis=1)))
    if needed > cache.max_length:
        raise ValueError(
            f"The cache has max_length {cache.max_length}, but {needed} tokens would be in it. "
            "Make a longer one with init_cache."
        )


def _describe(layers: tuple[LayerCache, ...]) -> str:
    kinds = collections.Counter((array.shape, array.dtype) for array in jax.tree.leaves(layers))
    return ", ".join(f"{n} arrays of {dtype}{list(shape)}" for (shape, dtype), n in kinds.items())


def _check_mask(attention_mask: Any, shape: tuple[int, ...]) -> AnyArray:
    mask = _as_array("attention_mask", attention_mask)
    check_shape("attention_mask", mask, shape, "the shape of input_ids")
    if not is_traced(mask) and not np.isin(np.asarray(mask), (0, 1)).all():
        raise ValueError("attention_mask must hold 1 for a token and 0 for padding, nothing else.")
    return mask != 0


def _as_array(name: str, value: Any) -> AnyArray:
    if isinstance(value, str):
        raise TypeError(f"{name} must be an array; got text. See model.tokenizer.encode.")
    if isinstance(value, list | tuple) and any(map(is_traced, jax.tree.leaves(value))):
        return jnp.asarray(value)
    try:
        return as_array(value)
    except ValueError:
        raise ValueError(
            f"The rows of {name} differ in length: pad them, and pass attention_mask."
        ) from None
