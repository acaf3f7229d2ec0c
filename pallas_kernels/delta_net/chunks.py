"""The gated delta rule for many tokens, in jnp and in float32.

Each head has a state S ``[key_dim, value_dim]``. For each token in turn:

    S = exp(decay) * S
    S = S + outer(k, beta * (v - k S))
    output = q S

A token with ``decay = beta = 0`` leaves the state as it is.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.delta_net.reference import to_value_heads
from pallas_kernels.sizes import pad_to_multiple

CHUNK = 64
einsum = functools.partial(jnp.einsum, precision="highest")


class Tokens(NamedTuple):
    """What the rule reads of each token.

    Attributes:
        q, k: ``[batch, time, key_heads, key_dim]``. No key is longer than 1.
        v: ``[batch, time, value_heads, value_dim]``, in the dtype of q and k.
        decay, beta: float32 ``[batch, time, value_heads]``.
        restart: bool ``[batch, time]``: True where the state is emptied before the token.
        snapshot: int32 ``[batch]``: a count of whole chunks, from 1 on. If given, the state after
            so many is a third result.
    """

    q: jax.Array
    k: jax.Array
    v: jax.Array
    decay: jax.Array
    beta: jax.Array
    restart: jax.Array | None = None
    snapshot: jax.Array | None = None


def by_chunks(state: jax.Array, tokens: Tokens) -> tuple[jax.Array, ...]:
    """The outputs, shaped as v, and the new state, which alone passes from chunk to chunk.

    Within a chunk, what each token writes, ``beta * (v - k S)``, is linear in what the earlier ones
    wrote. One triangular solve gives it for all of them.
    """
    time, heads = tokens.v.shape[1:3]
    size = min(time, CHUNK)

    def chunked(x: jax.Array) -> jax.Array:
        x = pad_to_multiple(x.swapaxes(1, 2), size, 2)
        return jnp.moveaxis(x.reshape(*x.shape[:2], -1, size, *x.shape[3:]), 2, 0)

    q, k, v, decay, beta = (x.astype(jnp.float32) for x in tokens[:5])
    q, k = to_value_heads(q, heads), to_value_heads(k, heads)
    restart = jnp.broadcast_to(
        False if tokens.restart is None else tokens.restart[..., None], beta.shape
    )
    q, k, v, decay, beta, restart = map(chunked, (q, k, v, decay, beta, restart))
    total, sequence = jnp.cumsum(decay, axis=-1), jnp.cumsum(restart, axis=-1)
    # What is left, at each token, of the chunk's first state and of each earlier token's write.
    of_state = jnp.where(sequence == 0, jnp.exp(total), 0)[..., None]
    sees = jnp.tri(size, dtype=bool) & (sequence[..., :, None] == sequence[..., None, :])
    of_write = jnp.exp(jnp.where(sees, total[..., :, None] - total[..., None, :], -jnp.inf))

    solved = lax.linalg.triangular_solve(
        beta[..., None] * einsum("...id,...jd->...ij", k, k) * of_write,
        beta[..., None] * jnp.concatenate([v, k * of_state], axis=-1),
        left_side=True,
        lower=True,
        unit_diagonal=True,
    )
    scores = einsum("...id,...jd->...ij", q, k) * of_write

    def read_chunk(states: list[jax.Array], chunk: Any) -> tuple[list[jax.Array], jax.Array]:
        (state, *saved), (solved, scores, q, k, left, count) = states, chunk
        values, keys = jnp.split(solved, [state.shape[-1]], axis=-1)
        writes = values - einsum("bhtk,bhkv->bhtv", keys, state)
        outputs = einsum("bhtk,bhkv->bhtv", q, state) + einsum("bhts,bhsv->bhtv", scores, writes)
        state = left * state + einsum("bhtk,bhtv->bhkv", k, writes)
        saved = [jax.vmap(jnp.where)(count == tokens.snapshot, state, old) for old in saved]
        return [state, *saved], outputs

    chunks = solved, scores, q * of_state, k * of_write[..., -1, :, None], of_state[..., -1:, :]
    states = [state] * (1 if tokens.snapshot is None else 2)
    states, outputs = lax.scan(read_chunk, states, (*chunks, 1 + jnp.arange(len(q))))
    outputs = lax.collapse(outputs.transpose(1, 0, 3, 2, 4), 1, 3)
    return outputs[:, :time].astype(tokens.v.dtype), *states
