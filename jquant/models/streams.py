"""The two residual streams that calibration runs side by side, and what a layer is fitted to."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jquant.layers.cache import LayerCache
from jquant.layers.linear import Compute, Linear, linear
from jquant.layers.module import Block
from jquant.layers.norm import Norm
from jquant.layers.residual import Residual
from jquant.layers.rope import locate
from jquant.layers.sublayer import Sublayer
from jquant.models.joining import Modules, to_block
from jquant.models.spec import BlockSpec
from jquant.quantization.hessian import Moments, moments


class Stream(NamedTuple):
    """One model's x ``[batch, time, hidden]``, with what else the current block reads.

    Attributes:
        embedding: The tokens' embedding for this layer, if the model has those.
        cache: An earlier layer's, if this one reads it.
    """

    x: jax.Array
    embedding: jax.Array | None = None
    cache: LayerCache | None = None


class Batch(NamedTuple):
    """Some windows' two streams. `mask` is False for padding, which comes last."""

    dense: Stream
    quantized: Stream
    mask: jax.Array


@functools.partial(jax.jit, static_argnums=(3, 4))
def writer_input(
    modules: Modules, stream: Stream, mask: jax.Array, part: Sublayer, spec: BlockSpec
) -> jax.Array:
    return part.writer_input(*_arguments(modules, stream, mask, spec))[0]


@functools.partial(jax.jit, static_argnums=(3, 4))
def add_residual(
    modules: Modules, stream: Stream, mask: jax.Array, residual: Residual, spec: BlockSpec
) -> Stream:
    return stream._replace(x=residual(*_arguments(modules, stream, mask, spec))[0])


@functools.partial(jax.jit, static_argnums=3)
def filled_cache(modules: Modules, stream: Stream, mask: jax.Array, spec: BlockSpec) -> LayerCache:
    return spec.mixer.writer_input(*_arguments(modules, stream, mask, spec))[1]


@functools.partial(jax.jit, static_argnums=3)
def write(stream: Stream, inputs: jax.Array, layer: Linear, scale: float) -> Stream:
    return stream._replace(x=stream.x + linear(inputs, layer, Compute()) * scale)


def _arguments(
    modules: Modules, stream: Stream, mask: jax.Array, spec: BlockSpec
) -> tuple[Any, ...]:
    (batch, time), (x, embedding, cache) = mask.shape, stream
    if cache is None:
        cache = jax.tree.map(jnp.zeros_like, spec.mixer.cache_shapes(batch, time, x.dtype))
    offset = jnp.broadcast_to(jnp.arange(time), (batch, time))
    positions = locate(offset, mask, spec.mixer.rope, mask.sum(axis=1))
    positions = positions.as_prompt()._replace(embedding=embedding)
    return to_block(modules, spec, join=False), x, cache, positions, Compute()


@functools.partial(jax.jit, static_argnums=(0, 1))
def no_moments(inputs: int, outputs: int) -> Moments:
    return Moments(*(jnp.zeros((inputs, n), jnp.float32) for n in (inputs, outputs)))


@functools.partial(jax.jit, static_argnums=2)
def normed(modules: Modules, batch: Batch, norm: Norm | None) -> tuple[jax.Array, jax.Array]:
    """What the layers after `norm` read in each stream, in float32."""
    dense, quantized = (stream.x.astype(jnp.float32) for stream in batch[:2])
    block = Block(**modules)
    return (dense, quantized) if norm is None else (norm(block, dense), norm(block, quantized))


@functools.partial(jax.jit, donate_argnums=0)
def add_input_moments(
    total: Moments, dense: jax.Array, quantized: jax.Array, weight: jax.Array
) -> Moments:
    """Sums the drift of the inputs, where each token has a `weight`; `through` converts it."""
    weight = weight[..., None].astype(jnp.float32)
    dense, quantized = (jnp.where(weight != 0, x * weight, 0) for x in (dense, quantized))
    return jax.tree.map(jnp.add, total, moments(quantized, dense - quantized))


@jax.jit
def through(total: Moments, weights: tuple[jax.Array, ...]) -> Moments:
    """Turns a drift of the inputs into that of the outputs."""
    return total._replace(drift=total.drift @ jnp.concatenate(weights).astype(jnp.float32).T)


@functools.partial(jax.jit, static_argnums=4, donate_argnums=0)
def add_gap_moments(
    total: Moments, batch: Batch, inputs: jax.Array, layer: Linear, scale: float
) -> Moments:
    """The dense stream is already past the layer, which is to close the whole gap to it."""
    reached = write(batch.quantized, inputs, layer, scale).x
    gap = (batch.dense.x.astype(jnp.float32) - reached) / scale
    weight = token_weights(batch)[..., None]
    return jax.tree.map(jnp.add, total, moments(inputs * weight, gap * weight))


@jax.jit
def token_weights(batch: Batch) -> jax.Array:
    """One over each hidden state's norm, since later layers see only its direction.

    Without this, the few tokens whose states are hundreds of times the usual size rule the sums.
    """
    squares = jnp.sum(batch.dense.x.astype(jnp.float32) ** 2, axis=-1)
    return jnp.where(batch.mask & (squares != 0), jax.lax.rsqrt(squares), 0)


@jax.jit
def squared_error(batch: Batch) -> jax.Array:
    gap = batch.dense.x.astype(jnp.float32) - batch.quantized.x
    return jnp.sum((gap * token_weights(batch)[..., None]) ** 2)
