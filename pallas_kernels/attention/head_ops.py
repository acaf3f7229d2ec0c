"""What happens to each head before and after the softmax, in jnp. The kernels run this too.

q, k, v = the norm of each head
q, k    = rope(q), rope(k)
out     = softmax(q k) v * sigmoid(gate)

Each line computes in float32, and rounds once.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.norm import inverse_rms, rescale, with_offset


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class HeadNorms:
    """The weights ``[head_dim]`` of an RMSNorm on each head; None where there is no norm."""

    query: jax.Array | None = None
    key: jax.Array | None = None
    value: jax.Array | None = None
    epsilon: float = dataclasses.field(default=0.0, metadata={"static": True})
    offset: float = dataclasses.field(default=0.0, metadata={"static": True})  # Added to each.

    @property
    def weights(self) -> tuple[jax.Array | None, ...]:
        return self.query, self.key, self.value

    def __call__(self, *heads: jax.Array) -> list[jax.Array]:
        """Norms the queries, and any keys and values after them: ``[..., head_dim]`` each."""

        def norm(x: jax.Array, weight: jax.Array) -> jax.Array:
            # With the barrier, XLA scales x in rope's pass. Else it writes x out twice before that.
            factor = jax.lax.optimization_barrier(inverse_rms(x, self.epsilon))
            return rescale(x, factor, with_offset(weight, self.offset))

        return [x if w is None else norm(x, w) for x, w in zip(heads, self.weights, strict=False)]


NO_NORMS = HeadNorms()


def rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    """Rope on ``[..., heads, head_dim]``, with the same angles for every head."""
    return rotate_pairs(x, cos[..., None, :], sin[..., None, :])


def rotate_pairs(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    """Rotates features i and i + pairs by their angle, and leaves those from ``2 * pairs`` on."""
    pairs = cos.shape[-1]
    a, b = (x[..., start : start + pairs].astype(jnp.float32) for start in (0, pairs))
    turned = jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)
    if 2 * pairs == x.shape[-1]:
        return turned
    return jnp.concatenate([turned, x[..., 2 * pairs :]], axis=-1)


def apply_gate(x: jax.Array, gate: jax.Array | None) -> jax.Array:
    if gate is None:
        return x
    return (x.astype(jnp.float32) * lax.logistic(gate.astype(jnp.float32))).astype(x.dtype)
