"""A cache that gives each sequence one row of slots, and grouped-query attention over it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jquant.layers.cache import Scores
from jquant.layers.rope import Positions
from jquant.packed import meshes
from pallas_kernels import (
    SINCE_AMPERE,
    Implementation,
    apply_gate,
    compute_capability,
    decode_attention,
    has_attention_kernel,
    has_gpu,
    has_packed_attention_kernel,
    hide_unseen,
    packed_attention,
    pad_to_multiple,
    rotate,
    softmax,
    warn_of_slow_path,
    write_cache,
)

einsum = functools.partial(jnp.einsum, precision="highest", preferred_element_type=jnp.float32)
_MOST_SCORES = 2**26  # 256 MiB of float32; longer inputs attend a block of queries at a time.
_LONG_PROMPT = 1024  # From here on, writing the scores out costs more than setting cuDNN up.
_PARTS = 4  # Of a long prompt in jnp. They compute 5/8 of the scores, and each is compiled apart.


class ContiguousCache(NamedTuple):
    """An `AttentionCache`: keys, after rope, and values ``[batch, kv_heads, slots, head_dim]``."""

    keys: jax.Array
    values: jax.Array

    @property
    def max_length(self) -> int:
        return self.keys.shape[2]

    def grow(self, max_length: int) -> ContiguousCache:
        padding = ((0, 0), (0, 0), (0, max_length - self.max_length), (0, 0))
        return ContiguousCache(jnp.pad(self.keys, padding), jnp.pad(self.values, padding))

    def attend(
        self,
        q: jax.Array,
        k: jax.Array | None,
        v: jax.Array | None,
        positions: Positions,
        scores: Scores,
        implementation: Implementation | None,
    ) -> tuple[jax.Array, ContiguousCache]:
        """Uses a kernel for one token and for some prompts, and jnp for the rest."""
        (batch, time), is_prompt = q.shape[:2], positions.offset is None
        if is_prompt:  # No token sees a prompt's padding, so it may be stored like any other token.
            offset = jnp.broadcast_to(jnp.arange(time, dtype=jnp.int32), (batch, time))
            positions = positions._replace(offset=offset, mask=None)
        on_mesh = meshes.find_mesh(q, self.keys) is not None
        if time == 1 and not on_mesh and positions.mask is None:
            mixed, keys, values = attend_one_token(
                q, k, v, *self, positions, scores, implementation
            )
            return mixed, ContiguousCache(keys, values)
        if time == 1 and implementation != "xla":
            reason = "does not run on a mesh" if on_mesh else "takes no attention_mask"
            warn_of_slow_path("decode_attention", f"the kernel {reason}")

        heads = scores.norms(*(x for x in (q, k, v) if x is not None))
        q, *new = [*(rotate(x, positions.cos, positions.sin) for x in heads[:2]), *heads[2:]]
        is_alone = bool(new) and is_prompt  # Its tokens see nothing but each other.
        if is_alone and implementation != "xla":
            by_kernel = _prompt_by_kernel(q, new[0], new[1], positions.first, scores, on_mesh)
            if by_kernel is not None:
                return apply_gate(by_kernel, scores.gate), self._with_prompt(new)
        slots: Any = positions.offset
        slots = slots % self.max_length if scores.ring else slots
        cache = self.write(new, slots, positions.mask) if new else self
        in_parts = is_alone and time >= _LONG_PROMPT and positions.first is None and not on_mesh
        by_jnp = cache._prompt_by_jnp if in_parts else cache._by_jnp
        return apply_gate(by_jnp(q, positions, scores), scores.gate), cache

    def write(
        self, new: Sequence[jax.Array], slots: Any, mask: jax.Array | None
    ) -> ContiguousCache:
        """Stores keys and values ``[batch, time, kv_heads, head_dim]``, except for padding."""
        slots = slots if mask is None else jnp.where(mask, slots, self.max_length)
        return ContiguousCache(*(write_cache(*pair, slots) for pair in zip(self, new, strict=True)))

    def _with_prompt(self, new: Sequence[jax.Array]) -> ContiguousCache:
        put = functools.partial(lax.dynamic_update_slice_in_dim, start_index=0, axis=2)
        return ContiguousCache(*(put(x, y.swapaxes(1, 2)) for x, y in zip(self, new, strict=True)))

    def _prompt_by_jnp(self, q: jax.Array, positions: Positions, scores: Scores) -> jax.Array:
        """In a few parts, each of which leaves out the keys that lie after it."""
        time, offset, parts = q.shape[1], positions.offset, []
        assert offset is not None
        for start, end in itertools.pairwise(time * i // _PARTS for i in range(_PARTS + 1)):
            earlier = ContiguousCache(*(x[:, :, :end] for x in self))
            own = positions._replace(offset=offset[:, start:end])
            parts.append(earlier._by_jnp(q[:, start:end], own, scores))
        return jnp.concatenate(parts, axis=1)

    def _by_jnp(self, q: jax.Array, positions: Positions, scores: Scores) -> jax.Array:
        (batch, time, heads, head_dim), kv_heads = q.shape, self.keys.shape[1]
        scale, window, sinks = scores[:3]
        offset, first = positions.offset, positions.first
        assert offset is not None
        shared = offset[:, :1]  # The tokens that each row held before these.

        def mix(q: jax.Array, offset: jax.Array, first: jax.Array | None) -> jax.Array:
            grouped = q.reshape(*q.shape[:2], kv_heads, heads // kv_heads, head_dim)
            scores = einsum("btkgd,bksd->bktgs", grouped, self.keys) * scale
            newest = offset[:, None, :, None, None]
            if first is not None:
                # A packed token sees its own sequence, and the shared tokens as if just before it.
                own, end = (x[:, None, :, None, None] for x in (first, shared))
                slots = jnp.arange(self.max_length)
                newest = jnp.where(slots < end, newest - own + end, newest)
                newest = jnp.where((slots >= end) & (slots < own), -1, newest)
            weights = softmax(hide_unseen(scores, newest, window), sinks)
            mixed = einsum("bktgs,bksd->bktgd", weights.astype(q.dtype), self.values)
            return mixed.swapaxes(1, 2).reshape(q.shape).astype(q.dtype)

        block = max(1, _MOST_SCORES // max(1, batch * heads * self.max_length))
        if time <= block:
            return mix(q, offset, first)
        by_block = jax.tree.map(lambda x: split_time(x, -(-time // block)), (q, offset, first))
        # Without the checkpoint, a gradient would keep every block's scores.
        mixed = lax.map(jax.checkpoint(lambda inputs: mix(*inputs)), by_block)
        return mixed.swapaxes(0, 1).reshape(batch, -1, heads, head_dim)[:, :time]


def attend_one_token(
    q: jax.Array,
    k: jax.Array | None,
    v: jax.Array | None,
    keys: jax.Array,
    values: jax.Array,
    positions: Positions,
    scores: Scores,
    implementation: Implementation | None,
    pages: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`decode_attention`, for the arguments of `attend` and a cache's arrays."""
    assert positions.offset is not None and q.shape[1] == 1
    qkv = jnp.concatenate([x for x in (q, k, v) if x is not None], axis=2)[:, 0]
    append = k is not None
    if implementation == "mosaic_gpu" and not has_attention_kernel(qkv, keys, append):
        implementation = None  # The products can still use theirs, so warn and go on.
    mixed, keys, values = decode_attention(
        *(qkv, keys, values, positions.offset[:, 0], positions.cos[:, 0], positions.sin[:, 0]),
        pages=pages,
        window=scores.window,
        scale=scores.scale,
        sinks=scores.sinks,
        gate=None if scores.gate is None else scores.gate[:, 0],
        query_norm=scores.norms.query,
        key_norm=scores.norms.key,
        value_norm=scores.norms.value,
        epsilon=scores.norms.epsilon,
        norm_offset=scores.norms.offset,
        append=append,
        ring=scores.ring,
        implementation=implementation,
    )
    return mixed[:, None], keys, values


def _prompt_by_kernel(
    q: jax.Array, k: jax.Array, v: jax.Array, first: jax.Array | None, scores: Scores, on_mesh: bool
) -> jax.Array | None:
    """By our kernel for packed prompts, or by cuDNN for a long one; None if neither applies."""
    is_plain = scores.window is None and scores.sinks is None and len(q) == 1 and not on_mesh
    if first is not None and is_plain and has_packed_attention_kernel(q[0]):
        k, v = (x[0].swapaxes(0, 1) for x in (k, v))
        return packed_attention(q[0], k, v, first[0], scores.scale)[None]
    if q.shape[1] >= _LONG_PROMPT and has_gpu():
        if (why_not := _why_not_cudnn(q, on_mesh)) is None:
            return _by_cudnn(q, k, v, first, scores)
        warn_of_slow_path("Attention over a long prompt", why_not)
    return None


def _by_cudnn(
    q: jax.Array, k: jax.Array, v: jax.Array, first: jax.Array | None, scores: Scores
) -> jax.Array:
    scale, window, sinks = scores[:3]
    own = None if first is None else jnp.arange(q.shape[1]) >= first[:, None, :, None]
    reach = None if window is None or window >= q.shape[1] else (window - 1, 0)
    attention: Any = jax.nn.dot_product_attention

    def attend(implementation: Any, *qkv: jax.Array) -> jax.Array:
        options = {"mask": own, "scale": scale, "is_causal": True, "local_window_size": reach}
        causal: Any = functools.partial(attention, **options, implementation=implementation)
        if sinks is None:
            return causal(*qkv)
        # JAX casts the logarithm of the mass to the dtype of q, and XLA drops that cast with ours.
        mixed, log_mass = causal(*qkv, return_residual=True)
        kept = lax.logistic(log_mass.astype(jnp.float32) - sinks.astype(jnp.float32))
        return (mixed * kept[..., None]).astype(q.dtype)

    cuda, default = (functools.partial(attend, name) for name in ("cudnn", "xla"))
    return lax.platform_dependent(q, k, v, cuda=cuda, default=default)


def _why_not_cudnn(q: jax.Array, on_mesh: bool) -> str | None:
    """Why cuDNN cannot read this prompt; None if it can."""
    if on_mesh:
        return "cuDNN is not used on a mesh"
    if compute_capability() not in SINCE_AMPERE:
        return f"cuDNN is not used on sm_{compute_capability()}"
    if q.dtype not in (jnp.float16, jnp.bfloat16):
        return f"cuDNN takes float16 and bfloat16, not {q.dtype}"
    widest = 256 if compute_capability() == 90 else 128
    if q.shape[-1] % 8 or q.shape[-1] > widest:
        return f"cuDNN takes a head_dim that is a multiple of 8, up to {widest}, not {q.shape[-1]}"
    return None


def split_time(x: jax.Array, blocks: int) -> jax.Array:
    """``[batch, time, ...]`` as ``[blocks, batch, time / blocks, ...]``, padded with zeros."""
    return pad_to_multiple(x, blocks, 1).reshape(len(x), blocks, -1, *x.shape[2:]).swapaxes(0, 1)
