"""What the kernels take, and their launch. It has no kernel code, so any JAX can import it."""

import jax
import jax.numpy as jnp

from pallas_kernels import target
from pallas_kernels.delta_net.chunks import Tokens
from pallas_kernels.delta_net.reference import DeltaNetWeights, Rows, count_key_heads

HEAD_DIM = 128  # A thread for each feature, and 128 registers for its share of the state.
_TAPS = range(2, 5)  # Each tap takes six more registers, and a thread has few to spare.
_LARGEST_CLUSTER = 8


def why_unsupported(rows: Rows, weights: DeltaNetWeights) -> str | None:
    """Why the kernel cannot take arrays of these shapes and dtypes, if it cannot."""
    if any(map(jax.export.is_symbolic_dim, (*rows.state.shape, *weights.conv.shape))):
        return "the state's shape is symbolic"
    if (sizes := rows.state.shape[2:]) != (HEAD_DIM, HEAD_DIM):
        return f"the kernel takes keys and values of {HEAD_DIM}, not {sizes[0]} and {sizes[1]}"
    if (taps := weights.conv.shape[1]) not in _TAPS:
        return f"the kernel takes {_TAPS[0]} to {_TAPS[-1]} taps, not {taps}"
    for array in rows.qkvz, rows.a, rows.b, *weights:
        if array.dtype not in (jnp.float16, jnp.bfloat16, jnp.float32):
            return f"the kernel takes float16, bfloat16 and float32, not {array.dtype}"
    return None


def suits_chunk_kernels(state: jax.Array, tokens: Tokens) -> bool:
    """Whether the kernels for many tokens take these, on this card."""
    if any(map(jax.export.is_symbolic_dim, tokens.v.shape)) or tokens.restart is not None:
        return False
    fits = state.shape[2:] == (HEAD_DIM, HEAD_DIM) and tokens.v.dtype in (jnp.float16, jnp.bfloat16)
    return fits and tokens.v.size > 0 and target.compute_capability() == target.HOPPER


def is_clustered(rows: Rows) -> bool:
    """Whether the value heads of a key head get a block each, in one cluster."""
    group = rows.state.shape[1] // count_key_heads(rows.recent.shape[1], rows.state.shape)
    return target.compute_capability() == target.HOPPER and 1 < group <= _LARGEST_CLUSTER
