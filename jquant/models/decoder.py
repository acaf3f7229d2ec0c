"""One decoder for llama, mistral, qwen2 and qwen3.

Each stage is jit-compiled by itself. Under an outer jit, a block is thus traced once however many
layers there are; with none, it is also compiled once. Layers are not stacked for a scan, because
XLA would copy each layer's weights out of the stack before a kernel could read them.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jquant.layers.attention import Positions, locate
from jquant.layers.linear import Linear, Matrix, embed, linear
from jquant.models import parallel
from jquant.models.block import Block, run_block, run_block_in_place
from jquant.models.cache import KVCache, empty_cache
from jquant.models.config import Config
from jquant.models.programs import program
from pallas_kernels import Implementation, rms_norm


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

    def blank_cache(self, batch: int, max_length: int) -> KVCache:
        """As `empty_cache`, but all layers share one's buffers: it must not be donated."""
        config = dataclasses.replace(self.config, windows=self.config.windows[:1])
        one = dataclasses.replace(self, config=config).empty_cache(batch, max_length)
        return KVCache(one.layers * self.config.layers, one.lengths)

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
    is_prompt: bool = False,
) -> tuple[jax.Array, KVCache]:
    """Runs every block on `ids` ``[batch, time]``, which follow the tokens in `cache`.

    Args:
        decoder: The weights.
        ids: Token ids.
        real: False for padding; None if there is none.
        cache: The earlier tokens.
        donate: Whether to write into the buffers of `cache`, which must not be used again.
        is_prompt: Promises that `cache` is empty and has room, and that any padding comes last.

    Returns:
        ``[batch, time, hidden]``, NaN for a token that the cache has no room for; and the cache.
    """
    config, layers = decoder.config, []
    x, positions, lengths = embed_tokens(
        decoder.without_blocks(), ids, real, cache.lengths, cache.max_length
    )
    positions = positions.as_prompt() if is_prompt else positions
    run = run_block_in_place if donate else run_block
    for block, layer, window in zip(decoder.blocks, cache.layers, config.windows, strict=True):
        x, layer = run(block, x, layer, positions, config, window, decoder.implementation)
        layers.append(layer)
    return x, KVCache(tuple(layers), lengths)


@program(static_from=4)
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
    is_padded, real = real is not None, jnp.ones(ids.shape, bool) if real is None else real
    x = embed(decoder.embedding, jnp.where(real, ids, 0), decoder.dtype, decoder.implementation)
    positions = locate(lengths, real, decoder.config.frequencies)
    assert positions.offset is not None
    overflows = real & (positions.offset >= max_length)
    x = jnp.where(overflows[..., None], jnp.nan, x)
    positions = positions if is_padded else positions._replace(real=None)
    return x, positions, lengths + real.sum(axis=1, dtype=jnp.int32)


@jax.jit
def logits(decoder: Decoder, x: jax.Array) -> jax.Array:
    """``[..., vocab]`` from the last block's output ``[..., hidden]``."""
    head = decoder.embedding if decoder.head is None else decoder.head
    x = rms_norm(x, decoder.norm, decoder.config.norm_epsilon)
    return parallel.to_logits(x, head, lambda x, w: linear(x, Linear(w), decoder.implementation))
