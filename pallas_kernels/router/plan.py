"""How the router's kernel shares out its work. Any JAX can import this file."""

from pallas_kernels.sizes import cdiv

BLOCKS, WARPS = 8, 16  # In a token's cluster, and in each of its blocks.
CHUNK = 256  # The inputs in a warp's load.
_MOST_TOKENS = 16  # One wave of clusters.
_MOST_LOADS = 16  # A thread holds all its weights in registers.
_MOST_EXPERTS = 1024  # A warp holds a token's logits in registers.


def fits_top_k(tokens: int, experts: int, chosen: int) -> bool:
    """Each choice ends in a lane of its own."""
    return tokens > 0 and experts <= _MOST_EXPERTS and chosen <= 32


def fits(tokens: int, experts: int, k: int) -> bool:
    """Whether the kernel can also compute the logits. A load takes 8 inputs."""
    loads = cdiv(experts, BLOCKS * WARPS) * cdiv(k, CHUNK)
    return tokens <= _MOST_TOKENS and loads <= _MOST_LOADS and k % 8 == 0
