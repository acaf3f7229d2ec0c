"""Inputs for decode attention, and what it should make of them, in float64 NumPy."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Inputs(NamedTuple):
    qkv: np.ndarray
    keys: np.ndarray
    values: np.ndarray
    lengths: np.ndarray
    cos: np.ndarray
    sin: np.ndarray


def shapes(batch, heads, kv_heads, max_length, head_dim, dtype):
    cache = jax.ShapeDtypeStruct((batch, kv_heads, max_length, head_dim), dtype)
    qkv = jax.ShapeDtypeStruct((batch, heads + 2 * kv_heads, head_dim), dtype)
    angles = jax.ShapeDtypeStruct((batch, head_dim // 2), "float32")
    return Inputs(qkv, cache, cache, jax.ShapeDtypeStruct((batch,), "int32"), angles, angles)


def random_inputs(lengths, heads, kv_heads, max_length, head_dim, dtype, unused=np.nan, seed=0):
    """Slots from each row's length on hold `unused`."""
    rng, lengths = np.random.default_rng(seed), np.asarray(lengths, np.int32)
    like = shapes(len(lengths), heads, kv_heads, max_length, head_dim, dtype)
    qkv, keys, values = (rng.standard_normal(x.shape, np.float32).astype(x.dtype) for x in like[:3])
    for row in np.flatnonzero(lengths >= 0):
        keys[row, :, lengths[row] :] = values[row, :, lengths[row] :] = unused
    angles = rng.uniform(0, 2 * np.pi, like.cos.shape).astype(np.float32)
    return Inputs(qkv, keys, values, lengths, np.cos(angles), np.sin(angles))


def in_pages(inputs, seed=0):
    """The same rows in shuffled pages of 64, with a spare one; and their page table."""
    batch, _, max_length, _ = inputs.keys.shape
    table = np.random.default_rng(seed).permutation(batch * max_length // 64 + 1).astype(np.int32)
    table = table[:-1].reshape(batch, -1)

    def pool(rows):
        pages = np.ones((table.size + 1, rows.shape[1], 64, rows.shape[3]), rows.dtype)
        pages[table] = np.stack(np.split(rows, table.shape[1], axis=2), axis=1)
        return pages

    return inputs._replace(keys=pool(inputs.keys), values=pool(inputs.values)), table


def in_rows(results, table):
    """The results of a call with pages, as those of one without."""
    out, *pools = map(np.asarray, results)
    assert all((np.delete(pool, table.ravel(), axis=0) == 1).all() for pool in pools)
    return out, *(np.concatenate(pool[table.T], axis=2) for pool in pools)


def check(inputs, results, window=None, scale=None):
    """Asserts that `results` are right."""
    out, keys, values = map(np.asarray, results)
    batch, kv_heads, max_length, head_dim = inputs.keys.shape
    heads = inputs.qkv.shape[1] - 2 * kv_heads
    assert out.shape == (batch, heads, head_dim)
    assert out.dtype == keys.dtype == values.dtype == inputs.qkv.dtype

    want_keys, want_values = inputs.keys.copy(), inputs.values.copy()
    for row in np.flatnonzero((inputs.lengths >= 0) & (inputs.lengths < max_length)):
        slot = inputs.lengths[row]
        q, k, v = np.split(inputs.qkv[row], [heads, heads + kv_heads])
        q, k = (_rotate(x, inputs.cos[row], inputs.sin[row]) for x in (q, k))
        assert (abs(keys[row, :, slot].astype("f8") - k) <= _rope_error(k, out.dtype)).all()
        want_keys[row, :, slot], want_values[row, :, slot] = keys[row, :, slot], v

        seen = slice(0 if window is None else max(0, slot + 1 - window), slot + 1)
        want, bound = _attend(q, want_keys[row, :, seen], want_values[row, :, seen], scale)
        share = (abs(out[row].astype("f8") - want) / bound).max()
        assert share <= 1, f"row {row}, of length {slot}, is off by {share:.3g} times the bound"
    assert keys.tobytes() == want_keys.tobytes()
    assert values.tobytes() == want_values.tobytes()


def _rotate(x, cos, sin):
    a, b = np.split(x.astype("f8"), 2, axis=-1)
    turned = (a + 1j * b) * (cos.astype("f8") + 1j * sin)
    return np.concatenate([turned.real, turned.imag], axis=-1)


def _rope_error(exact, dtype):
    """One rounding to `dtype`, after float32 arithmetic."""
    return abs(exact) * float(jnp.finfo(dtype).eps) / 2 + _rope_slack(exact)


def _rope_slack(exact):
    return 2.0**-22 * abs(exact).max(axis=-1, keepdims=True)


def _attend(q, keys, values, scale):
    """The output for exact queries ``[heads, head_dim]``, and a bound on each element's error."""
    dtype, (kv_heads, _, head_dim) = keys.dtype, keys.shape
    q = q.reshape(kv_heads, -1, head_dim)
    scale = 1 / np.sqrt(head_dim) if scale is None else scale
    keys, values = keys.astype("f8").swapaxes(1, 2) * scale, values.astype("f8")
    q, low, high = (
        (q + side * _rope_slack(q)).astype(dtype).astype("f8") for side in (0, -1, 1)
    )  # They differ where float32 arithmetic may tip a query's rounding.
    scores = q @ keys
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    want = weights @ values

    # Each weight is rounded once, and moves with its score's error. So is the output rounded once.
    score_error = (high - low + 2.0**-20 * abs(q)) @ abs(keys)
    drift = score_error + (weights * score_error).sum(axis=-1, keepdims=True)
    rounding, tiny = float(jnp.finfo(dtype).eps) / 2, float(jnp.finfo(dtype).smallest_subnormal)
    bound = (weights * (rounding + drift) + tiny) @ abs(values) + rounding * abs(want) + tiny
    return want.reshape(-1, head_dim), bound.reshape(-1, head_dim)
