"""A float64 NumPy decoder, one head and one token at a time, that shares no code with jquant."""

import math

import numpy as np


def logits(config, weights, ids):
    """``[time, vocab]`` for one sequence. `config` is config.json, `weights` dense by name."""
    w = {name: np.asarray(value, np.float64) for name, value in weights.items()}

    def linear(x, path):
        return x @ w[f"{path}.weight"].T + w.get(f"{path}.bias", 0)

    def norm(x, path):
        mean_square = (x**2).mean(-1, keepdims=True)
        return x / np.sqrt(mean_square + config["rms_norm_eps"]) * w[f"{path}.weight"]

    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    x = w["model.embed_tokens.weight"][np.asarray(ids)]
    for layer in range(config["num_hidden_layers"]):
        at = f"model.layers.{layer}"
        h = norm(x, f"{at}.input_layernorm")
        q = linear(h, f"{at}.self_attn.q_proj").reshape(len(x), heads, -1)
        k = linear(h, f"{at}.self_attn.k_proj").reshape(len(x), kv_heads, -1)
        v = linear(h, f"{at}.self_attn.v_proj").reshape(len(x), kv_heads, -1)
        if config["model_type"] == "qwen3":
            q, k = norm(q, f"{at}.self_attn.q_norm"), norm(k, f"{at}.self_attn.k_norm")
        mixed = attention(rope(q, config), rope(k, config), v, window(config, layer))
        x = x + linear(mixed.reshape(len(x), -1), f"{at}.self_attn.o_proj")
        h = norm(x, f"{at}.post_attention_layernorm")
        gate, up = linear(h, f"{at}.mlp.gate_proj"), linear(h, f"{at}.mlp.up_proj")
        x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{at}.mlp.down_proj")
    return linear(
        norm(x, "model.norm"), "lm_head" if "lm_head.weight" in w else "model.embed_tokens"
    )


def greedy(config, weights, prompt, count):
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(logits(config, weights, ids)[-1].argmax()))
    return ids[len(prompt) :]


def attention(q, k, v, width):
    out, heads_per_key = np.zeros_like(q), q.shape[1] // k.shape[1]
    for t, head in np.ndindex(q.shape[:2]):
        seen = slice(max(0, t + 1 - width) if width else 0, t + 1), head // heads_per_key
        scores = k[seen] @ q[t, head] / math.sqrt(q.shape[2])
        weights = np.exp(scores - scores.max())
        out[t, head] = weights / weights.sum() @ v[seen]
    return out


def window(config, layer):
    if config["model_type"] == "mistral":
        return config["sliding_window"]
    if not config.get("use_sliding_window"):
        return None
    if "layer_types" in config:
        slides = config["layer_types"][layer] == "sliding_attention"
    else:
        slides = layer >= config["max_window_layers"]
    return config["sliding_window"] if slides else None


def rope(x, config):
    half = x.shape[-1] // 2
    speeds = np.array([frequency(config, i / half) for i in range(half)])
    turn = np.exp(1j * np.arange(len(x))[:, None, None] * speeds)
    turned = (x[..., :half] + 1j * x[..., half:]) * turn
    return np.concatenate([turned.real, turned.imag], axis=-1)


def frequency(config, exponent):
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    plain = (rope.get("rope_theta") or config["rope_theta"]) ** -exponent
    kind = rope.get("rope_type") or rope.get("type")
    if kind != "llama3":
        return plain / rope["factor"] if kind == "linear" else plain
    wavelength, context = 2 * math.pi / plain, rope["original_max_position_embeddings"]
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    if wavelength < context / high:
        return plain
    if wavelength > context / low:
        return plain / rope["factor"]
    smooth = (context / wavelength - low) / (high - low)
    return (1 - smooth) * plain / rope["factor"] + smooth * plain


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
