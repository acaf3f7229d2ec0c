"""Runs one block of the decoder: each of its sublayers adds to the residual stream.

Where its weights are joined, a block is four products and one call for attention.
"""

import functools

import jax

from jquant.layers.cache import LayerCache
from jquant.layers.linear import Compute
from jquant.layers.module import Block
from jquant.layers.rope import Positions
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
        *others, last = spec.residuals
        for residual in others:
            x, cache = residual(block, x, cache, positions, compute)
        factor = block.layer_scalar if spec.output_scale else None
        return last(block, x, cache, positions, compute, factor)

    return parallel.automatically(stage, block, x, cache, positions, like=(x, cache))


_jit_block = functools.partial(program, static_from=4, result_like=lambda *args: args[1:3])
run_block = _jit_block()(_block)
run_block_in_place = _jit_block(donate_argnums=2)(_block)
