"""What the kernel computes, in jnp."""

import dataclasses

import jax
import jax.numpy as jnp

from pallas_kernels.norm import rms_norm, with_offset


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PostNorm:
    """An RMSNorm's weight ``[hidden]`` and constants; and perhaps a `factor` ``[1]``."""

    weight: jax.Array
    factor: jax.Array | None
    epsilon: float = dataclasses.field(metadata={"static": True})
    offset: float = dataclasses.field(metadata={"static": True})


def add_normed(x: jax.Array, y: jax.Array, norm: PostNorm) -> jax.Array:
    """``(x + rms_norm(y)) * factor``, in float32 and rounded once."""
    normed = rms_norm(y.astype(jnp.float32), with_offset(norm.weight, norm.offset), norm.epsilon)
    total = x.astype(jnp.float32) + normed
    return (total if norm.factor is None else total * norm.factor.astype(jnp.float32)).astype(
        x.dtype
    )
