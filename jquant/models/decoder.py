"""The one decoder, which runs any `ModelSpec`.

Each stage is jit-compiled by itself. Under an outer jit, a block is thus traced once however many
layers there are; with none, it is also compiled once. Layers are not stacked for a scan, because
XLA would copy each layer's weights out of the stack before a kernel could read them.
"""

import dataclasses
import functools
import warnings
from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jquant.array import QuantizedArray
from jquant.layers.cache import LayerCache
from jquant.layers.linear import Adapted, Compute, Linear, Matrix, embed, linear
from jquant.layers.module import Block
from jquant.layers.rope import Positions, Rope, locate
from jquant.models import parallel
from jquant.models.block import block_program
from jquant.models.cache import KVCache, empty_cache
from jquant.models.programs import program
from jquant.models.spec import ModelSpec
from jquant.packed import meshes
from pallas_kernels import Activations, Implementation, has_constant_weights, suits_fp8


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

    @functools.cached_property
    def kind(self) -> Hashable:
        """Equal for decoders that run the same programs."""
        return jax.tree.structure(self), self.dtype

    @property
    def has_adapter(self) -> bool:
        nodes = jax.tree.leaves(self.blocks, is_leaf=lambda node: isinstance(node, Adapted))
        return any(isinstance(node, Adapted) for node in nodes)

    def cache_shapes(self, batch: int, max_length: int) -> tuple[LayerCache, ...]:
        shapes: dict[int, LayerCache] = {}
        for mixer, layers in self.spec.mixers.items():
            shapes |= dict.fromkeys(layers, mixer.cache_shapes(batch, max_length, self.dtype))
        return tuple(shapes[layer] for layer in range(len(shapes)))

    def empty_cache(
        self, batch: int, max_length: int, shared: bool = False, planned: ArrayLike | None = None
    ) -> KVCache:
        """On the weights' devices. If `shared`, like layers share buffers: never donate those.

        `planned` is the length that each row will reach; by default `max_length`.
        """
        shapes = self.cache_shapes(batch, max_length)
        alike = self.spec.mixers.values() if shared else [[i] for i in range(len(shapes))]
        made = tuple(shapes[first] for first, *_ in alike)
        cache = empty_cache(self.norm, made, parallel.replicated_like(self.norm))
        by_layer = {i: layer for same, layer in zip(alike, cache.layers, strict=True) for i in same}
        layers = tuple(by_layer[i] for i in range(len(shapes)))
        if not self.spec.has_length_dependent_rope:
            return KVCache(layers, cache.lengths)
        planned = jnp.full(batch, max_length if planned is None else planned, jnp.int32)
        return KVCache(layers, cache.lengths, parallel.replicate(planned, self.norm))

    def embed(self, ids: jax.Array) -> jax.Array:
        return _scaled(
            embed(self.embedding, ids, self.dtype, self.implementation), self.spec.embedding_scale
        )

    def inputs(
        self, ids: jax.Array, embeds: jax.Array | None = None
    ) -> tuple[jax.Array, list[jax.Array] | None]:
        """The first block's input, from `embeds` if given; and any embeddings for each layer."""
        return _scaled(self.embed(ids) if embeds is None else embeds, self.spec.input_scale), None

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


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class LayerEmbeddingDecoder(Decoder):
    """Has the weights of `LayerEmbeddings` too.

    One more field in `Decoder`, even if None, would not fit the pytree checkpoints of other models.
    """

    layer_embeddings: Block = dataclasses.field(kw_only=True)

    def inputs(
        self, ids: jax.Array, embeds: jax.Array | None = None
    ) -> tuple[jax.Array, list[jax.Array] | None]:
        x, make = super().inputs(ids, embeds)[0], self.spec.layer_embeddings
        assert make is not None
        return x, make(self.layer_embeddings, ids, x, Compute(self.implementation))


def hidden_states(
    decoder: Decoder,
    ids: jax.Array,
    mask: jax.Array | None,
    cache: KVCache,
    *,
    donate: bool = False,
    is_prompt: bool = False,
    embeds: jax.Array | None = None,
    first: jax.Array | None = None,
    remat: bool = False,
    is_outermost: bool = False,
) -> tuple[jax.Array, KVCache]:
    """Runs every block on `ids` ``[batch, time]``, which follow the tokens in `cache`.

    Args:
        decoder: The weights.
        ids: Token ids.
        mask: False for padding; None if there is none.
        cache: The earlier tokens.
        donate: Whether to write into the buffers of `cache`, which must not be used again.
        is_prompt: Promises that `cache` is empty and has room, and that any padding comes last.
        embeds: Takes the place of the embedding's rows.
        first: As in `Positions`, for packed sequences. Each follows the tokens in `cache`.
        remat: Whether a gradient computes each block again, and keeps only its input.
        is_outermost: Promises that no `jax.jit` encloses this call.

    Returns:
        ``[batch, time, hidden]``, NaN for a token that the cache has no room for; and the cache.
    """
    specs, layers = decoder.spec.blocks, list(cache.layers)
    ropes = tuple(dict.fromkeys(mixer.rope for mixer in decoder.spec.mixers))
    tokens = _Tokens(ids, mask, embeds, first, cache.planned)
    x, positions, embeddings, lengths = embed_tokens(
        decoder.without_blocks(), tokens, cache.lengths, cache.max_length, ropes
    )
    positions = [each.as_prompt() if is_prompt else each for each in positions]
    compute = Compute(decoder.implementation, decoder.activations)
    run = block_program(donate, is_outermost and jax.default_backend() == "gpu")
    run = jax.checkpoint(run, static_argnums=(4, 5)) if remat else run
    for index, (block, spec) in enumerate(zip(decoder.blocks, specs, strict=True)):
        at = positions[ropes.index(spec.mixer.rope)]._replace(pages=cache.pages)
        at = at if embeddings is None else at._replace(embedding=embeddings[index])
        owner = index if spec.mixer.cache_of is None else spec.mixer.cache_of
        x, layers[owner] = run(block, x, layers[owner], at, spec, compute)
    return x, dataclasses.replace(cache, layers=tuple(layers), lengths=lengths)


class _Tokens(NamedTuple):
    ids: jax.Array
    mask: jax.Array | None
    embeds: jax.Array | None
    first: jax.Array | None
    planned: jax.Array | None


_Embedded = tuple[jax.Array, list[Positions], list[jax.Array] | None, jax.Array]


@program(static_from=3)
def embed_tokens(
    decoder: Decoder, tokens: _Tokens, lengths: jax.Array, max_length: int, ropes: tuple[Rope, ...]
) -> _Embedded:
    """`Decoder.inputs`, with the positions for each rope between them; and the new lengths."""

    def stage(decoder: Decoder, tokens: _Tokens, lengths: jax.Array) -> _Embedded:
        ids, mask, embeds, first, planned = tokens
        is_token = jnp.ones(ids.shape, bool) if mask is None else mask
        embeds = None if embeds is None else jnp.where(is_token[..., None], embeds, 0)
        x, embeddings = decoder.inputs(jnp.where(is_token, ids, 0), embeds)
        offset = lengths[:, None] + jnp.cumsum(is_token, axis=1, dtype=jnp.int32) - is_token
        x = jnp.where((is_token & (offset >= max_length))[..., None], jnp.nan, x)
        positions = [locate(offset, mask, rope, planned, first) for rope in ropes]
        return x, positions, embeddings, lengths + is_token.sum(axis=1, dtype=jnp.int32)

    like = tokens.ids, tokens.ids, tokens.ids, lengths
    x, positions, embeddings, lengths = parallel.automatically(
        stage, decoder, tokens, lengths, like=like
    )
    if has_constant_weights():  # Else XLA would compute angles between two kernels that overlap.
        angles = [{"cos": at.cos, "sin": at.sin} for at in positions]
        x, angles = jax.lax.optimization_barrier((x, angles))
        positions = [at._replace(**own) for at, own in zip(positions, angles, strict=True)]
    return x, positions, embeddings, parallel.replicate(lengths, decoder.norm)


@jax.jit
def logits(decoder: Decoder, x: jax.Array) -> jax.Array:
    """``[..., vocab]`` from the last block's output ``[..., hidden]``."""
    head, spec = decoder.embedding if decoder.head is None else decoder.head, decoder.spec
    compute = Compute(decoder.implementation)  # The head's input is never rounded.
    if meshes.is_off_mesh(x, *jax.tree.leaves(head)):
        y = linear(x, Linear(head), compute, **spec.norm.options(decoder.norm))
    else:
        x = spec.norm.apply(decoder.norm, x)
        y = parallel.to_logits(x, head, lambda x, w: linear(x, Linear(w), compute))
    y = y if spec.logits_divisor == 1 else y / spec.logits_divisor
    if spec.logits_cap is None:
        return y
    return (spec.logits_cap * jnp.tanh(y.astype(jnp.float32) / spec.logits_cap)).astype(y.dtype)


def _scaled(x: jax.Array, scale: float) -> jax.Array:
    return x if scale == 1 else x * scale
