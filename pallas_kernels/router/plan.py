"""How the router's kernel shares out its work. Any JAX can import this file."""

from pallas_kernels.sizes import cdiv

BLOCKS, WARPS = 8, 16  # In a token's cluster, and in each of its blocks.
CHUNK = 256  # The inputs in a warp's load.
_MOST_TOKENS = 16  # One wave of clusters.
_MOST_LOADS = 16  # A thread holds all its weights in registers.


def fits(tokens: int, experts: int, k: int, chosen: int) -> bool:
    """A load takes 8 inputs, and each choice ends in a lane of its own."""
    loads = cdiv(experts, BLOCKS * WARPS) * cdiv(k, CHUNK)
    return 0 < tokens <= _MOST_TOKENS and loads <= _MOST_LOADS and k % 8 == 0 and chosen <= 32
