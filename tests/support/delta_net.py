"""Random inputs for a delta net's step and delta rule, and their exact results in float64 NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import DeltaNetRows, DeltaNetWeights, DeltaRuleTokens, delta_net_step
from tests.support.weights import TOLERANCE, relative_error

EPSILON = 1e-3  # About the mean square of a head's output, so that leaving it out shows.
step = functools.partial(delta_net_step, epsilon=EPSILON)


def random_step(mask, key_heads, value_heads, dtype="float32", sizes=(128, 128), taps=4, seed=0):
    """Rows, of which those that are padding have NaN for their token; and weights."""
    rng, mask = np.random.default_rng(seed), np.array(mask, bool)
    batch, values = len(mask), value_heads * sizes[1]
    channels = 2 * key_heads * sizes[0] + values

    def normal(*shape, dtype=dtype):
        return rng.standard_normal(shape, np.float32).astype(jnp.dtype(dtype))

    token = [normal(batch, size) for size in (channels + values, value_heads, value_heads)]
    for array in token:
        array[~mask] = np.nan
    state = normal(batch, value_heads, *sizes, dtype="float32")
    rows = DeltaNetRows(*token, state, normal(batch, channels, taps - 1), mask)
    others = (normal(size, dtype="float32") for size in (value_heads, value_heads, sizes[1]))
    return rows, DeltaNetWeights(normal(channels, taps), *others)


def exact_step(rows, weights):
    """The output, the state and the recent inputs, one row and one head at a time."""
    (qkvz, a, b, state, recent, mask), (conv, a_log, dt_bias, norm) = jax.tree.map(
        lambda x: np.array(x, np.float64), (rows, weights)
    )
    (batch, heads, key_dim, value_dim), channels = state.shape, len(conv)
    keys, y = (channels - heads * value_dim) // 2, np.zeros((batch, heads, value_dim))
    for row in np.flatnonzero(mask):
        window = np.column_stack([recent[row], qkvz[row, :channels]])
        recent[row], mixed = window[:, 1:], _silu((window * conv).sum(axis=1))
        queries, key_heads = mixed[: 2 * keys].reshape(2, -1, key_dim)
        v, z = mixed[2 * keys :].reshape(heads, -1), qkvz[row, channels:].reshape(heads, -1)
        for h, s in enumerate(state[row]):
            q, k = (x[h * len(x) // heads] for x in (queries, key_heads))
            q, k = q / np.sqrt((q @ q + 1e-6) * key_dim), k / np.sqrt(k @ k + 1e-6)
            s *= np.exp(-np.exp(a_log[h]) * np.logaddexp(0, a[row, h] + dt_bias[h]))
            s += np.outer(k, (v[h] - k @ s) / (1 + np.exp(-b[row, h])))
            y[row, h] = q @ s / np.sqrt(np.mean((q @ s) ** 2) + EPSILON) * norm * _silu(z[h])
    return y.reshape(batch, heads * value_dim), state, recent


def check_step(results, rows, weights):
    (y, state, recent), exact = map(np.asarray, results), exact_step(rows, weights)
    assert (y.dtype, state.dtype, recent.dtype) == (rows.qkvz.dtype, "f4", rows.qkvz.dtype)
    assert relative_error(y, exact[0]) < TOLERANCE[y.dtype.name]
    assert relative_error(state, exact[1]) < TOLERANCE["float32"]
    np.testing.assert_array_equal(recent.astype(np.float64), exact[2])
    np.testing.assert_array_equal(state[~rows.mask], rows.state[~rows.mask])


def random_tokens(batch, time, heads, dtype, sizes=(128, 128), forgetting=0.05, seed=0):
    """A state and tokens. The keys are alike, so each token's write depends on the earlier ones."""
    rng, by_value_head = np.random.default_rng(seed), (batch, time, heads[1])
    q, k = rng.standard_normal((2, batch, time, heads[0], sizes[0]), np.float32) + 1
    k /= np.linalg.norm(k, axis=-1, keepdims=True)
    v = rng.standard_normal((*by_value_head, sizes[1]), np.float32)
    decay, beta = rng.random((2, *by_value_head), np.float32)
    qkv = (x.astype(jnp.dtype(dtype)) for x in (q, k, v))
    state = rng.standard_normal((batch, heads[1], *sizes), np.float32)
    return state, DeltaRuleTokens(*qkv, -np.float32(forgetting) * decay, beta)


def check_rule(results, state, tokens, tolerance=None):
    """By default, within a few roundings to the tokens' dtype."""
    q, k, v, decay, beta = (np.asarray(x, np.float64) for x in tokens[:5])
    state, outputs = state.astype(np.float64), np.zeros_like(v)
    saved = [] if tokens.snapshot is None else [np.zeros_like(state)]
    for row, t, head in np.ndindex(beta.shape):
        at, shared = (row, t, head), (row, t, head * k.shape[2] // v.shape[2])
        s = state[row, head]
        s *= np.exp(decay[at]) * (tokens.restart is None or not tokens.restart[row, t])
        s += np.outer(k[shared], beta[at] * (v[at] - k[shared] @ s))
        outputs[at] = q[shared] @ s
        if saved and t + 1 == 64 * tokens.snapshot[row]:
            saved[0][row, head] = s
    assert (results[0].dtype, results[1].dtype) == (tokens.v.dtype, np.float32)
    for found, exact in zip(results, (outputs, state, *saved), strict=True):
        assert relative_error(found, exact) < (tolerance or 2 * jnp.finfo(tokens.v.dtype).eps)


def _silu(x):
    return x / (1 + np.exp(-x))
