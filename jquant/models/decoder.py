"""The one decoder, which runs any `ModelSpec`.

Each stage is jit-compiled by itself. Under an outer jit, a block is thus traced once however many
layers there are; with none, it is also compiled once. Layers are not stacked for a scan, because
XLA would copy each layer's weights out of the stack before a kernel could read them.
"""

import dataclasses
import functools
import warnings

import jax
import jax.numpy as jnp

from jquant.array import QuantizedArray
from jquant.layers.cache import LayerCache
from jquant.layers.linear import Compute, Linear, Matrix, embed, linear
from jquant.layers.rope import Frequencies, Positions, locate
from jquant.layers.sublayer import Block
from jquant.models import parallel
from jquant.models.block import run_block, run_block_in_place
from jquant.models.cache import KVCache, empty_cache
from jquant.models.programs import program
from jquant.models.spec import ModelSpec
from pallas_kernels import Activations, Implementation, rms_norm, suits_fp8


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Decoder:
    """All weights, as a pytree. `head` is None where the embedding serves as the head too."""

    embedding: Matrix
    blocks: tuple[Block, ...]
    norm: jax.Array
    head: Matrix | None
    spec: ModelSpec = dataclasses.field(metadata={"static": True})
    implementation: Implementation | None = dataclasses.field(metadata={"static": True})
    activations: Activations = dataclasses.field(default=None, metadata={"static": True})

    @property
    def dtype(self) -> jnp.dtype:
        """The type of the activations and the cache."""
        return self.norm.dtype

    def cache_shapes(self, batch: int, max_length: int) -> tuple[LayerCache, ...]:
        shapes = functools.cache(lambda mixer: mixer.cache_shapes(batch, max_length, self.dtype))
        return tuple(shapes(block.mixer) for block in self.spec.blocks)

    def empty_cache(self, batch: int, max_length: int, shared: bool = False) -> KVCache:
        """On the weights' devices. If `shared`, like layers share buffers: never donate those."""
        shapes = self.cache_shapes(batch, max_length)
        made = tuple(dict.fromkeys(shapes)) if shared else shapes
        cache = empty_cache(self.norm, made, parallel.replicated_like(self.norm))
        layers = tuple(cache.layers[made.index(s)] for s in shapes) if shared else cache.layers
        return KVCache(layers, cache.lengths)

    def embed(self, ids: jax.Array) -> jax.Array:
        x = embed(self.embedding, ids, self.dtype, self.implementation)
        return x if self.spec.embedding_scale == 1 else x * self.spec.embedding_scale

    def with_activations(self, activations: Activations) -> "Decoder":
        """Warns if that changes nothing."""
        weights = jax.tree.leaves(self.blocks, is_leaf=lambda w: isinstance(w, QuantizedArray))
        layouts = (w.packed.packing.layout for w in weights if isinstance(w, QuantizedArray))
        if activations is not None and not any(map(suits_fp8, layouts)):
            warnings.warn(
                'activations="fp8" has no effect on this model: it needs FP8 or 4-bit integer '
                "weights, in groups of 128.",
                stacklevel=3,
            )
        return dataclasses.replace(self, activations=activations)

    def without_blocks(self) -> "Decoder":
        """What the first and last stages need: fewer arguments make a cheaper call."""
        return dataclasses.replace(self, blocks=())


def hidden_states(
    decoder: Decoder,
    ids: jax.Array,
    mask: jax.Array | None,
    cache: KVCache,
    *,
    donate: bool = False,
    is_prompt: bool = False,
) -> tuple[jax.Array, KVCache]:
    """Runs every block on `ids` ``[batch, time]``, which follow the tokens in `cache`.

    Args:
        decoder: The weights.
        ids: Token ids.
        mask: False for padding; None if there is none.
        cache: The earlier tokens.
        donate: Whether to write into the buffers of `cache`, which must not be used again.
        is_prompt: Promises that `cache` is empty and has room, and that any padding comes last.

    Returns:
        ``[batch, time, hidden]``, NaN for a token that the cache has no room for; and the cache.
    """
    specs, layers = decoder.spec.blocks, []
    ropes = tuple(dict.fromkeys(spec.mixer.frequencies for spec in specs))
    x, positions, lengths = embed_tokens(
        decoder.without_blocks(), ids, mask, cache.lengths, cache.max_length, ropes
    )
    positions = [each.as_prompt() if is_prompt else each for each in positions]
    compute = Compute(decoder.implementation, decoder.activations)
    run = run_block_in_place if donate else run_block
    for block, layer, spec in zip(decoder.blocks, cache.layers, specs, strict=True):
        at = positions[ropes.index(spec.mixer.frequencies)]
        x, layer = run(block, x, layer, at, spec, compute)
        layers.append(layer)
    return x, KVCache(tuple(layers), lengths)


@program(static_from=4)
def embed_tokens(
    decoder: Decoder,
    ids: jax.Array,
    mask: jax.Array | None,
    lengths: jax.Array,
    max_length: int,
    ropes: tuple[Frequencies, ...],
) -> tuple[jax.Array, list[Positions], jax.Array]:
    """The first block's input, the positions for each rope, and the rows' lengths afterwards."""

    def stage(
        decoder: Decoder, ids: jax.Array, mask: jax.Array | None, lengths: jax.Array
    ) -> tuple[jax.Array, list[Positions], jax.Array]:
        is_token = jnp.ones(ids.shape, bool) if mask is None else mask
        x = decoder.embed(jnp.where(is_token, ids, 0))
        offset = lengths[:, None] + jnp.cumsum(is_token, axis=1, dtype=jnp.int32) - is_token
        x = jnp.where((is_token & (offset >= max_length))[..., None], jnp.nan, x)
        positions = [locate(offset, mask, frequencies) for frequencies in ropes]
        return x, positions, lengths + is_token.sum(axis=1, dtype=jnp.int32)

    x, positions, lengths = parallel.automatically(
        stage, decoder, ids, mask, lengths, like=(ids, ids, lengths)
    )
    return x, positions, parallel.replicate(lengths, decoder.norm)


@jax.jit
def logits(decoder: Decoder, x: jax.Array) -> jax.Array:
    """``[..., vocab]`` from the last block's output ``[..., hidden]``."""
    head, spec = decoder.embedding if decoder.head is None else decoder.head, decoder.spec
    x = rms_norm(x, decoder.norm, spec.norm_epsilon)
    compute = Compute(decoder.implementation)  # The head's input is never rounded.
    y = parallel.to_logits(x, head, lambda x, w: linear(x, Linear(w), compute))
    return y if spec.logits_divisor == 1 else y / spec.logits_divisor
