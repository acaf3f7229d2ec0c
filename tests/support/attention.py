"""Inputs for decode attention, and what it should make of them, in float64 NumPy."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

# Each family's `head_dim`, and its extras as `random_case` takes them.
FAMILIES = {
    "Llama": (128, {}),
    "gpt-oss": (64, {"arrays": "sinks", "window": 70}),
    "Phi-3": (96, {}),
    "Phi-4": (128, {"pairs": 48}),
    "Qwen3.5": (256, {"pairs": 32, "arrays": "query_norm key_norm gate", "epsilon": 0.1}),
    "Gemma 4": (512, {"arrays": "query_norm key_norm value_norm", "scale": 0.05}),
    "Gemma 4, shared": (256, {"arrays": "query_norm", "append": False, "window": 70}),
}
EVERYTHING = {"arrays": "sinks gate query_norm key_norm value_norm", "epsilon": 0.1}
EVERYTHING |= {"norm_offset": 1.0}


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


def random_case(sizes, extras, unused=np.nan):
    """`random_inputs`, and keyword arguments.

    `extras` may have ``pairs``, for a partial rope, and any static keyword argument. Its entry
    ``arrays`` names the optional arrays to draw.
    """
    options, rng = dict(extras), np.random.default_rng(1)
    lengths, heads, _, _, head_dim, dtype = sizes
    if options.get("append", True):
        inputs = random_inputs(*sizes, unused)
    else:  # The new token is in its slot already, and nothing overwrites the unused ones.
        inputs = random_inputs(np.add(lengths, 1), *sizes[1:], unused=7.0)
        inputs = inputs._replace(qkv=inputs.qkv[:, :heads], lengths=inputs.lengths - 1)
    pairs = options.pop("pairs", None)
    inputs = inputs._replace(cos=inputs.cos[:, :pairs], sin=inputs.sin[:, :pairs])
    sizes = {"sinks": heads, "gate": (len(inputs.qkv), heads, head_dim)}
    for name in options.pop("arrays", "").split():
        mean, deviation = (3, 2) if name == "sinks" else (1, 0.5)  # Sinks that matter.
        options[name] = rng.normal(mean, deviation, sizes.get(name, head_dim)).astype(dtype)
    return inputs, options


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


def check(inputs, results, window=None, scale=None, append=True, ring=False, **options):
    """Asserts that `results` are right, for these keyword arguments of `decode_attention`."""
    out, keys, values = map(np.asarray, results)
    batch, kv_heads, max_length, head_dim = inputs.keys.shape
    heads = inputs.qkv.shape[1] - 2 * kv_heads * append
    assert out.shape == (batch, heads, head_dim)
    assert out.dtype == keys.dtype == values.dtype == inputs.qkv.dtype

    want_keys, want_values = inputs.keys.copy(), inputs.values.copy()
    for row in np.flatnonzero((inputs.lengths >= 0) & (ring | (inputs.lengths < max_length))):
        length = inputs.lengths[row]
        slot, angles = length % max_length, (inputs.cos[row], inputs.sin[row])
        parts = np.split(inputs.qkv[row], [heads, heads + kv_heads])
        q, k, v = (
            _normed(x, options.get(f"{name}_norm"), **options)
            for x, name in zip(parts, ("query", "key", "value"), strict=True)
        )
        if append:
            k, slack = _rotate(*k, *angles)
            rounding = abs(k) * float(jnp.finfo(out.dtype).eps) / 2
            assert (abs(keys[row, :, slot].astype("f8") - k) <= rounding + slack).all()
            assert (abs(values[row, :, slot].astype("f8") - v[0]) <= v[1]).all()
            want_keys[row, :, slot] = keys[row, :, slot]
            want_values[row, :, slot] = values[row, :, slot]

        seen = slice(0 if window is None else max(0, slot + 1 - window), length + 1)
        cache = want_keys[row, :, seen], want_values[row, :, seen]
        want, bound = _attend(*_rotate(*q, *angles), *cache, scale, options.get("sinks"))
        if "gate" in options:
            want, bound = _gated(want, bound, options["gate"][row])
        share = (abs(out[row].astype("f8") - want) / bound).max()
        assert share <= 1, f"row {row}, of length {length}, is off by {share:.3g} times the bound"
    assert keys.tobytes() == want_keys.tobytes()
    assert values.tobytes() == want_values.tobytes()


def _rounded(exact, slack, dtype):
    """`exact` in `dtype`, and how far an error of up to `slack` before the rounding may move it."""
    middle, low, high = ((exact + side * slack).astype(dtype).astype("f8") for side in (0, -1, 1))
    return middle, high - low


def _normed(x, weight, epsilon=1e-6, norm_offset=0, **_):
    """The heads after any norm, and each element's slack."""
    wide = x.astype("f8")
    if weight is None:
        return wide, np.zeros_like(wide)
    exact = wide / np.sqrt((wide**2).mean(axis=-1, keepdims=True) + epsilon)
    exact *= weight.astype("f8") + norm_offset
    return _rounded(exact, 2.0**-21 * abs(exact), x.dtype)


def _rotate(x, slack, cos, sin):
    """Rope, not yet rounded; and the slack, with that of float32 arithmetic."""
    pairs = len(cos)
    a, b, rest = np.split(x, [pairs, 2 * pairs], axis=-1)
    turned = (a + 1j * b) * (cos.astype("f8") + 1j * sin)
    exact = np.concatenate([turned.real, turned.imag, rest], axis=-1)
    of_pair = slack[:, :pairs] + slack[:, pairs : 2 * pairs]
    slack = np.concatenate([of_pair, of_pair, slack[:, 2 * pairs :]], axis=-1)
    return exact, slack + 2.0**-22 * abs(exact).max(axis=-1, keepdims=True)


def _attend(q, slack, keys, values, scale, sinks):
    """The output for exact queries ``[heads, head_dim]``, and a bound on each element's error."""
    dtype, (kv_heads, _, head_dim) = keys.dtype, keys.shape
    q, slack = (x.reshape(kv_heads, -1, head_dim) for x in _rounded(q, slack, dtype))
    scale = 1 / np.sqrt(head_dim) if scale is None else scale
    keys, values = keys.astype("f8").swapaxes(1, 2) * scale, values.astype("f8")
    scores = q @ keys
    peak = scores.max(axis=-1, keepdims=True)
    weights = np.exp(scores - peak)
    sunk = 0 if sinks is None else np.exp(sinks.astype("f8").reshape(peak.shape) - peak)
    weights /= weights.sum(axis=-1, keepdims=True) + sunk
    want = weights @ values

    # Each weight is rounded once, and moves with its score's error. So is the output rounded once.
    score_error = (slack + 2.0**-20 * abs(q)) @ abs(keys)
    drift = score_error + (weights * score_error).sum(axis=-1, keepdims=True)
    rounding, tiny = float(jnp.finfo(dtype).eps) / 2, float(jnp.finfo(dtype).smallest_subnormal)
    bound = (weights * (rounding + drift) + tiny) @ abs(values) + rounding * abs(want) + tiny
    return want.reshape(-1, head_dim), bound.reshape(-1, head_dim)


def _gated(want, bound, gate):
    """The product is computed in float32, and rounded once more."""
    factor, info = 1 / (1 + np.exp(-gate.astype("f8"))), jnp.finfo(gate.dtype)
    error = (float(info.eps) / 2 + 2.0**-21) * abs(want * factor) + float(info.smallest_subnormal)
    return want * factor, bound * factor + error
