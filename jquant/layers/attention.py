"""Causal grouped-query attention over a cache: rope, the cache write and the softmax."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jquant.models.cache import LayerCache
from jquant.packed import meshes
from pallas_kernels import (
    SINCE_AMPERE,
    Implementation,
    compute_capability,
    decode_attention,
    has_attention_kernel,
    has_gpu,
    hide_unseen,
    rotate,
    warn_of_slow_path,
    write_cache,
)

einsum = functools.partial(jnp.einsum, precision="highest", preferred_element_type=jnp.float32)
_MOST_SCORES = 2**26  # 256 MiB of float32; longer inputs attend a block of queries at a time.
_LONG_PROMPT = 1024  # From here on, writing the scores out costs more than setting cuDNN up.


class Positions(NamedTuple):
    """Where new tokens stand. Every layer shares it.

    Attributes:
        offset: int32 ``[batch, time]``: the number of real tokens before each, and so its slot.
            None for a prompt: nothing is before it, and any padding comes last.
        real: bool ``[batch, time]``: False for padding, which is neither stored nor seen. None
            if there is no padding.
        cos, sin: float32 ``[batch, time, head_dim / 2]``, of the rotary angles.
    """

    offset: jax.Array | None
    real: jax.Array | None
    cos: jax.Array
    sin: jax.Array

    def as_prompt(self) -> "Positions":
        """No real token sees a prompt's padding, so it may be stored like any other."""
        return self._replace(offset=None, real=None)


def locate(lengths: jax.Array, real: jax.Array, frequencies: tuple[float, ...]) -> Positions:
    """The positions of tokens that follow `lengths` ``[batch]`` earlier ones."""
    offset = lengths[:, None] + jnp.cumsum(real, axis=1, dtype=jnp.int32) - real
    angles = offset.astype(jnp.float32)[..., None] * np.asarray(frequencies, np.float32)
    return Positions(offset, real, jnp.cos(angles), jnp.sin(angles))


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    cache: LayerCache,
    positions: Positions,
    window: int | None,
    implementation: Implementation | None = None,
) -> tuple[jax.Array, LayerCache]:
    """Stores the new keys and values, and computes ``softmax(q k / sqrt(head_dim)) v``.

    Args:
        q: Queries ``[batch, time, heads, head_dim]``, before rope.
        k: Keys ``[batch, time, kv_heads, head_dim]``, before rope.
        v: Values, shaped as the keys.
        cache: The earlier tokens. A token past its end is not stored.
        positions: Where the new tokens stand.
        window: How many tokens a token sees, itself included; None for all before it.
        implementation: ``"xla"`` rules out the kernel for one token, and cuDNN for a long prompt.

    Returns:
        An array like `q`, and the cache. Scores, the softmax and sums are in float32.
    """
    batch, time, heads, _ = q.shape
    offset, real, cos, sin = positions
    on_mesh = meshes.find_mesh(q, cache.keys) is not None
    if offset is None:
        if time >= _LONG_PROMPT and implementation != "xla" and has_gpu():
            if (reason := _cudnn_obstacle(q, on_mesh)) is None:
                return _read_prompt(rotate(q, cos, sin), rotate(k, cos, sin), v, cache, window)
            warn_of_slow_path("Attention over a long prompt", reason)
        offset = jnp.broadcast_to(jnp.arange(time, dtype=jnp.int32), (batch, time))
    if time == 1 and real is None and not on_mesh:
        qkv = jnp.concatenate([q, k, v], axis=2)[:, 0]
        return _step(qkv, offset[:, 0], cos[:, 0], sin[:, 0], cache, window, implementation)
    if time == 1 and implementation != "xla":
        reason = "does not run on a mesh" if on_mesh else "takes no attention_mask"
        warn_of_slow_path("decode_attention", f"the kernel {reason}")

    max_length = cache.keys.shape[2]
    slots = offset if real is None else jnp.where(real, offset, max_length)
    q, k = rotate(q, cos, sin), rotate(k, cos, sin)
    cache = LayerCache(write_cache(cache.keys, k, slots), write_cache(cache.values, v, slots))
    mix = functools.partial(_mix, cache=cache, window=window)
    block = max(1, _MOST_SCORES // max(1, batch * heads * max_length))
    if time <= block:
        return mix(q, offset), cache

    blocks = -(-time // block)
    by_block = _split_time(q, blocks), _split_time(offset, blocks)
    # Without the checkpoint, a gradient would keep every block's scores.
    mixed = lax.map(jax.checkpoint(lambda inputs: mix(*inputs)), by_block)
    return mixed.swapaxes(0, 1).reshape(batch, -1, *q.shape[2:])[:, :time], cache


def _cudnn_obstacle(q: jax.Array, on_mesh: bool) -> str | None:
    """Why cuDNN cannot read this prompt, if it cannot."""
    if on_mesh:
        return "cuDNN is not used on a mesh"
    if compute_capability() not in SINCE_AMPERE:
        return f"cuDNN is not used on sm_{compute_capability()}"
    if q.dtype not in (jnp.float16, jnp.bfloat16):
        return f"cuDNN takes float16 and bfloat16, not {q.dtype}"
    if q.shape[-1] % 8 or q.shape[-1] > 128:
        return f"cuDNN takes a head_dim that is a multiple of 8, up to 128, not {q.shape[-1]}"
    return None


def _read_prompt(
    q: jax.Array, k: jax.Array, v: jax.Array, cache: LayerCache, window: int | None
) -> tuple[jax.Array, LayerCache]:
    reach = None if window is None or window >= q.shape[1] else (window - 1, 0)
    causal = functools.partial(
        jax.nn.dot_product_attention, is_causal=True, local_window_size=reach
    )
    by_cudnn = functools.partial(causal, implementation="cudnn")
    keys, values = (
        lax.dynamic_update_slice_in_dim(stored, new.swapaxes(1, 2), 0, axis=2)
        for stored, new in zip(cache, (k, v), strict=True)
    )
    return lax.platform_dependent(q, k, v, cuda=by_cudnn, default=causal), LayerCache(keys, values)


def _step(
    qkv: jax.Array,
    lengths: jax.Array,
    cos: jax.Array,
    sin: jax.Array,
    cache: LayerCache,
    window: int | None,
    implementation: Implementation | None,
) -> tuple[jax.Array, LayerCache]:
    if implementation == "mosaic_gpu" and not has_attention_kernel(qkv, cache.keys):
        implementation = None  # The products can still use theirs, so this warns and goes on.
    mixed, keys, values = decode_attention(
        qkv, *cache, lengths, cos, sin, window=window, implementation=implementation
    )
    return mixed[:, None], LayerCache(keys, values)


def _mix(q: jax.Array, offset: jax.Array, cache: LayerCache, window: int | None) -> jax.Array:
    batch, time, heads, head_dim = q.shape
    kv_heads = cache.keys.shape[1]
    grouped = q.reshape(batch, time, kv_heads, heads // kv_heads, head_dim)
    scores = einsum("btkgd,bksd->bktgs", grouped, cache.keys) * head_dim**-0.5
    weights = jax.nn.softmax(hide_unseen(scores, offset[:, None, :, None, None], window), axis=-1)
    mixed = einsum("bktgs,bksd->bktgd", weights.astype(q.dtype), cache.values)
    return mixed.swapaxes(1, 2).reshape(q.shape).astype(q.dtype)


def _split_time(x: jax.Array, blocks: int) -> jax.Array:
    """``[batch, time, ...]`` as ``[blocks, batch, time / blocks, ...]``, padded with zeros."""
    x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % blocks)] + [(0, 0)] * (x.ndim - 2))
    return x.reshape(len(x), blocks, -1, *x.shape[2:]).swapaxes(0, 1)
