"""Runs one block of the decoder: each of its sublayers adds to the residual stream.

Where its weights are joined, a block is four products and one call for attention.
"""

import functools

import jax

from jquant.layers.cache import LayerCache
from jquant.layers.linear import Compute, Linear, linear
from jquant.layers.rope import Positions
from jquant.layers.sublayer import Block
from jquant.models import parallel
from jquant.models.programs import program
from jquant.models.spec import BlockSpec


def _block(
    block: Block,
    x: jax.Array,
    cache: LayerCache,
    positions: Positions,
    spec: BlockSpec,
    compute: Compute,
) -> tuple[jax.Array, LayerCache]:
    """The stream x ``[batch, time, hidden]`` after this block, and the block's cache."""

    def stage(
        block: Block, x: jax.Array, cache: LayerCache, positions: Positions
    ) -> tuple[jax.Array, LayerCache]:
        for part in spec.sublayers:
            y, cache = part.writer_input(block, x, cache, positions, compute)
            x = _add(x, y, getattr(block, part.writer), spec.residual_scale, compute)
        return x, cache

    return parallel.automatically(stage, block, x, cache, positions, like=(x, cache))


def _add(x: jax.Array, y: jax.Array, writer: Linear, scale: float, compute: Compute) -> jax.Array:
    if scale == 1:
        return linear(y, writer, compute, residual=x)  # The kernel adds it.
    return x + linear(y, writer, compute) * scale


_jit_block = functools.partial(program, static_from=4, result_like=lambda *args: args[1:3])
run_block = _jit_block()(_block)
run_block_in_place = _jit_block(donate_argnums=2)(_block)
