"""Runs one block of the decoder: each of its sublayers adds to the residual stream.

Where its weights are joined, a block is four products and one call for attention.
"""

import functools
from collections.abc import Callable
from typing import Any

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


@functools.cache
def block_program(donates_cache: bool, without_graph: bool) -> Callable[..., Any]:
    """`_block` under `jax.jit`. Only an outermost jit may be `without_graph`.

    XLA launches a program's kernels as a CUDA graph, and records it anew for each layer.
    For a short prompt or a mixture of experts, the host takes longer for it than the GPU to run.
    """
    options: dict[str, Any] = {"donate_argnums": 2} if donates_cache else {}
    if without_graph:
        options["compiler_options"] = {"xla_gpu_graph_min_graph_size": 2**30}
    return program(static_from=4, result_like=lambda *args: args[1:3], **options)(_block)
