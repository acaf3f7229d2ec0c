"""One layer of the decoder: attention and then a gated MLP, each added to the residual stream.

Where its weights are joined, a layer is four products and one call for attention.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jquant.layers.attention import Positions, attend
from jquant.layers.linear import Linear, linear
from jquant.models import parallel
from jquant.models.cache import LayerCache
from jquant.models.config import Config
from jquant.models.programs import program
from pallas_kernels import Implementation, rms_norm


class Block(NamedTuple):
    """One layer's weights. Layers that read the same input are joined into one, or else apart."""

    input_layernorm: jax.Array
    qkv_proj: tuple[Linear, ...]
    o_proj: Linear
    post_attention_layernorm: jax.Array
    gate_up_proj: tuple[Linear, ...]
    down_proj: Linear
    q_norm: jax.Array | None = None
    k_norm: jax.Array | None = None


def _block(
    block: Block,
    x: jax.Array,
    cache: LayerCache,
    positions: Positions,
    config: Config,
    window: int | None,
    implementation: Implementation | None,
) -> tuple[jax.Array, LayerCache]:
    """The stream x ``[batch, time, hidden]`` after this layer, and the layer's cache."""

    def stage(
        block: Block, x: jax.Array, cache: LayerCache, positions: Positions
    ) -> tuple[jax.Array, LayerCache]:
        mixed, cache = attention_heads(block, x, cache, positions, config, window, implementation)
        x = linear(mixed, block.o_proj, implementation, residual=x)
        units = gated_units(block, x, config, implementation)
        return linear(units, block.down_proj, implementation, residual=x), cache

    return parallel.automatically(stage, block, x, cache, positions, like=(x, cache))


_jit_block = functools.partial(program, static_from=4, result_like=lambda *args: args[1:3])
run_block = _jit_block()(_block)
run_block_in_place = _jit_block(donate_argnums=2)(_block)


def attention_heads(
    block: Block,
    x: jax.Array,
    cache: LayerCache,
    positions: Positions,
    config: Config,
    window: int | None,
    implementation: Implementation | None,
) -> tuple[jax.Array, LayerCache]:
    """The input of `o_proj`, and the cache."""
    (batch, time, _), epsilon = x.shape, config.norm_epsilon

    def to_heads(layer: Linear) -> jax.Array:
        y = linear(x, layer, implementation, block.input_layernorm, epsilon=epsilon)
        return y.reshape(batch, time, y.shape[-1] // config.head_dim, config.head_dim)

    parts = [to_heads(layer) for layer in block.qkv_proj]
    cuts = config.heads, config.heads + config.kv_heads
    q, k, v = jnp.split(parts[0], cuts, axis=2) if len(parts) == 1 else parts
    if block.q_norm is not None and block.k_norm is not None:
        q, k = rms_norm(q, block.q_norm, epsilon), rms_norm(k, block.k_norm, epsilon)
    mixed, cache = attend(q, k, v, cache, positions, window, implementation)
    return mixed.reshape(batch, time, config.heads * config.head_dim), cache


def gated_units(
    block: Block, x: jax.Array, config: Config, implementation: Implementation | None
) -> jax.Array:
    """The input of `down_proj`."""
    norm, epsilon = block.post_attention_layernorm, config.norm_epsilon
    project = functools.partial(
        linear, x, implementation=implementation, norm=norm, epsilon=epsilon
    )
    if len(block.gate_up_proj) == 1:
        return project(block.gate_up_proj[0], gated=True)
    gate, up = map(project, block.gate_up_proj)
    return jax.nn.silu(gate) * up
