"""What the kernels take, and their launch. It has no kernel code, so any JAX can import it."""

import jax
import jax.numpy as jnp

from pallas_kernels import target
from pallas_kernels.delta_net.chunks import Tokens
from pallas_kernels.delta_net.reference import DeltaNetWeights, Rows, count_key_heads
from pallas_kernels.dispatch import why_unsupported_dtype

HEAD_DIM = 128  # A thread for each feature, and 128 registers for its share of the state.
_TAPS = range(2, 5)  # Each tap takes six more registers, and a thread has few to spare.
_LARGEST_CLUSTER = 8


def why_unsupported(rows: Rows, weights: DeltaNetWeights) -> str | None:
    """Why the kernel cannot take arrays of these shapes and dtypes, if it cannot."""
    if any(map(jax.export.is_symbolic_dim, (*rows.state.shape, *weights.conv.shape))):
        return "the state's shape is symbolic"
    if reason := _why_unsupported_sizes(rows.state):
        return reason
    if (taps := weights.conv.shape[1]) not in _TAPS:
        return f"the kernel takes {_TAPS[0]} to {_TAPS[-1]} taps, not {taps}"
    for array in rows.qkvz, rows.a, rows.b, *weights:
        if array.dtype not in (jnp.float16, jnp.bfloat16, jnp.float32):
            return f"the kernel takes float16, bfloat16 and float32, not {array.dtype}"
    return None


def why_no_chunk_kernels(state: jax.Array, tokens: Tokens) -> str | None:
    """Why the kernels for many tokens cannot take these on this card, if they cannot."""
    if any(map(jax.export.is_symbolic_dim, tokens.v.shape)):
        return "the tokens' shape is symbolic"
    if (capability := target.compute_capability()) != target.HOPPER:
        return f"there is no kernel for sm_{capability}"
    if tokens.restart is not None:
        return "the kernel takes no packed sequences"
    return _why_unsupported_sizes(state) or why_unsupported_dtype(tokens.v)


def suits_convolution(qkvz: jax.Array, conv: jax.Array, state_shape: tuple[int, ...]) -> bool:
    """Whether the kernel for a prompt's convolution takes these."""
    if any(map(jax.export.is_symbolic_dim, qkvz.shape)) or not qkvz.size or target.interpreting():
        return False
    has_dtypes = why_unsupported_dtype(qkvz) is None and conv.dtype.itemsize in (2, 4)
    return has_dtypes and state_shape[2:] == (HEAD_DIM, HEAD_DIM) and conv.shape[1] in _TAPS


def _why_unsupported_sizes(state: jax.Array) -> str | None:
    if (sizes := state.shape[2:]) != (HEAD_DIM, HEAD_DIM):
        return f"the kernel takes keys and values of {HEAD_DIM}, not {sizes[0]} and {sizes[1]}"
    return None


def is_clustered(rows: Rows) -> bool:
    """Whether the value heads of a key head get a block each, in one cluster."""
    group = rows.state.shape[1] // count_key_heads(rows.recent.shape[1], rows.state.shape)
    return target.compute_capability() == target.HOPPER and 1 < group <= _LARGEST_CLUSTER
