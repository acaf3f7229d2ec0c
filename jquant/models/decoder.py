"""One decoder for llama, mistral, qwen2 and qwen3.

Each stage is jit-compiled by itself. Under an outer jit, a block is thus traced once however many
layers there are; with none, it is also compiled once. Layers are not stacked for a scan, because
XLA would copy each layer's weights out of the stack before a kernel could read them.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jquant.models import parallel
from jquant.models.attention import Positions, attend, locate
from jquant.models.cache import KVCache, LayerCache, empty_cache
from jquant.models.config import Config
from jquant.models.layers import Linear, Matrix, embed, linear, rms_norm
from pallas_kernels import Implementation


class Block(NamedTuple):
    """One layer's weights, named as in a checkpoint."""

    input_layernorm: jax.Array
    q_proj: Linear
    k_proj: Linear
    v_proj: Linear
    o_proj: Linear
    post_attention_layernorm: jax.Array
    gate_proj: Linear
    up_proj: Linear
    down_proj: Linear
    q_norm: jax.Array | None = None
    k_norm: jax.Array | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Decoder:
    """All weights, as a pytree. `head` is None where the embedding serves as the head too."""

    embedding: Matrix
    blocks: tuple[Block, ...]
    norm: jax.Array
    head: Matrix | None
    config: Config = dataclasses.field(metadata={"static": True})
    implementation: Implementation | None = dataclasses.field(metadata={"static": True})

    @property
    def dtype(self) -> jnp.dtype:
        """The type of the activations and the cache."""
        return self.norm.dtype

    def empty_cache(self, batch: int, max_length: int) -> KVCache:
        """A cache on the devices that the weights are on."""
        sharding = parallel.cache_sharding(self.norm, self.config, batch)
        return empty_cache(self.norm, self.config, batch, max_length, sharding)

    def without_blocks(self) -> "Decoder":
        """What the first and last stages need: fewer arguments make a cheaper call."""
        return dataclasses.replace(self, blocks=())


def hidden_states(
    decoder: Decoder,
    ids: jax.Array,
    real: jax.Array | None,
    cache: KVCache,
    *,
    donate: bool = False,
) -> tuple[jax.Array, KVCache]:
    """Runs every block on `ids` ``[batch, time]``, which follow the tokens in `cache`.

    Args:
        decoder: The weights.
        ids: Token ids.
        real: False for padding; None if there is none.
        cache: The earlier tokens.
        donate: Whether to write into the buffers of `cache`, which must not be used again.

    Returns:
        ``[batch, time, hidden]``, NaN for a token that the cache has no room for; and the cache.
    """
    config, layers = decoder.config, []
    x, positions, lengths = embed_tokens(
        decoder.without_blocks(), ids, real, cache.lengths, cache.max_length
    )
    run = _run_block_in_place if donate else run_block
    for block, layer, window in zip(decoder.blocks, cache.layers, config.windows, strict=True):
        x, layer = run(block, x, layer, positions, config, window, decoder.implementation)
        layers.append(layer)
    return x, KVCache(tuple(layers), lengths)


@functools.partial(jax.jit, static_argnums=4)
def embed_tokens(
    decoder: Decoder, ids: jax.Array, real: jax.Array | None, lengths: jax.Array, max_length: int
) -> tuple[jax.Array, Positions, jax.Array]:
    """The first block's input, the tokens' positions, and the rows' lengths after them."""
    stage = functools.partial(_embed_tokens, max_length=max_length)
    x, positions, lengths = parallel.automatically(
        stage, decoder, ids, real, lengths, like=(ids, ids, lengths)
    )
    return x, positions, parallel.replicate(lengths, decoder.norm)


def _embed_tokens(
    decoder: Decoder, ids: jax.Array, real: jax.Array | None, lengths: jax.Array, max_length: int
) -> tuple[jax.Array, Positions, jax.Array]:
    real = jnp.ones(ids.shape, bool) if real is None else real
    x = embed(decoder.embedding, jnp.where(real, ids, 0), decoder.dtype, decoder.implementation)
    positions = locate(lengths, real, decoder.config.frequencies)
    overflows = real & (positions.offset >= max_length)
    x = jnp.where(overflows[..., None], jnp.nan, x)
    return x, positions, lengths + real.sum(axis=1, dtype=jnp.int32)


def _block(
    block: Block,
    x: jax.Array,
    cache: LayerCache,
    positions: Positions,
    config: Config,
    window: int | None,
    implementation: Implementation | None,
) -> tuple[jax.Array, LayerCache]:
    """One layer: attention and then a gated MLP, each added to x ``[batch, time, hidden]``."""

    def stage(
        block: Block, x: jax.Array, cache: LayerCache, positions: Positions
    ) -> tuple[jax.Array, LayerCache]:
        h = rms_norm(x, block.input_layernorm, config.norm_epsilon)
        mixed, cache = attention_heads(block, h, cache, positions, config, window, implementation)
        x = x + linear(mixed, block.o_proj, implementation)

        h = rms_norm(x, block.post_attention_layernorm, config.norm_epsilon)
        units = gated_units(block, h, implementation)
        return x + linear(units, block.down_proj, implementation), cache

    return parallel.automatically(stage, block, x, cache, positions, like=(x, cache))


def attention_heads(
    block: Block,
    h: jax.Array,
    cache: LayerCache,
    positions: Positions,
    config: Config,
    window: int | None,
    implementation: Implementation | None,
) -> tuple[jax.Array, LayerCache]:
    """The input of `o_proj`, from the normed h ``[batch, time, hidden]``; and the cache."""
    project = functools.partial(linear, implementation=implementation)
    norm = functools.partial(rms_norm, epsilon=config.norm_epsilon)
    batch, time, _ = h.shape

    q = project(h, block.q_proj).reshape(batch, time, config.heads, config.head_dim)
    k = project(h, block.k_proj).reshape(batch, time, config.kv_heads, config.head_dim)
    v = project(h, block.v_proj).reshape(batch, time, config.kv_heads, config.head_dim)
    if block.q_norm is not None and block.k_norm is not None:
        q, k = norm(q, block.q_norm), norm(k, block.k_norm)
    mixed, cache = attend(q, k, v, cache, positions, window)
    return mixed.reshape(batch, time, config.heads * config.head_dim), cache


def gated_units(block: Block, h: jax.Array, implementation: Implementation | None) -> jax.Array:
    """The input of `down_proj`, from the normed h ``[batch, time, hidden]``."""
    project = functools.partial(linear, implementation=implementation)
    return jax.nn.silu(project(h, block.gate_proj)) * project(h, block.up_proj)


run_block = jax.jit(_block, static_argnums=(4, 5, 6))
_run_block_in_place = jax.jit(_block, static_argnums=(4, 5, 6), donate_argnums=2)


@jax.jit
def logits(decoder: Decoder, x: jax.Array) -> jax.Array:
    """``[..., vocab]`` from the last block's output ``[..., hidden]``."""
    head = decoder.embedding if decoder.head is None else decoder.head
    x = rms_norm(x, decoder.norm, decoder.config.norm_epsilon)
    return parallel.to_logits(x, head, lambda x, w: linear(x, Linear(w), decoder.implementation))
