"""Llama-3.1-8B's shape with random weights: as a `LanguageModel`, and in plain bfloat16 JAX."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jquant
from jquant.models.families import read_spec
from jquant.models.spec import EMBEDDING, HEAD

HEADS, KV_HEADS, ROPE_THETA, EPSILON, TOP_P = 32, 8, 5e5, 1e-5, 0.9


@dataclasses.dataclass(frozen=True)
class Shape:
    """`shrink` divides the widths and the lengths of text, for a trial on a CPU."""

    layers: int = 32
    shrink: int = 1

    @property
    def config(self) -> dict[str, Any]:
        return {
            "model_type": "llama",
            "num_hidden_layers": self.layers,
            "hidden_size": 4096 // self.shrink,
            "intermediate_size": 14336 // self.shrink,
            "vocab_size": 128256 // self.shrink,
            "num_attention_heads": HEADS,
            "num_key_value_heads": KV_HEADS,
            "max_position_embeddings": 131072,
            "rope_theta": ROPE_THETA,
            "rms_norm_eps": EPSILON,
        }

    @property
    def token_bytes(self) -> int:
        """What one token takes in the cache."""
        return self.layers * 2 * KV_HEADS * (self.config["hidden_size"] // HEADS) * 2


def random_tensors(shape: Shape) -> Iterator[tuple[str, jax.Array]]:
    for seed, (name, row) in enumerate(read_spec(shape.config).tensors().items()):
        yield name, _random(seed, row.shape)


@functools.partial(jax.jit, static_argnums=1)
def _random(seed: int, size: tuple[int, ...]) -> jax.Array:
    if len(size) == 1:
        return jnp.ones(size, jnp.bfloat16)
    return (jax.random.normal(jax.random.key(seed), size) * size[1] ** -0.5).astype(jnp.bfloat16)


@dataclasses.dataclass
class Streamed:
    model: jquant.LanguageModel
    prefix_cache: bool = True

    def steps(self, prompts: np.ndarray, count: int) -> Iterator[int]:
        """Yields the last row's token as each step's tokens reach the host."""
        stream = self.model.stream(
            prompts, max_new_tokens=count, top_p=TOP_P, stop=[], prefix_cache=self.prefix_cache
        )
        return (token.id for token in stream if token.request == len(prompts) - 1)


class Quantized(Streamed):
    """Layers in groups of 128, by default of 4-bit integers, through the public interface."""

    def __init__(
        self, shape: Shape, tables_too: bool, encoding: Any = "int", activations: Any = None
    ) -> None:
        quantize = functools.partial(jquant.quantize, encoding=encoding)
        tensors = {
            name: quantize(w) if "_proj" in name or (tables_too and w.ndim == 2) else w
            for name, w in random_tensors(shape)
        }
        checkpoint = jquant.Checkpoint(tensors, shape.config)
        self.model = jquant.LanguageModel.from_pretrained(
            checkpoint, dtype="bfloat16", activations=activations
        )
        self.bytes_read = self.model.nbytes - tensors[EMBEDDING].nbytes


class Plain:
    """What a careful user would write: joined projections, a donated cache, one program a step.

    It has our sampler, so that no speed-up comes from there, and never waits for a token.
    """

    def __init__(self, shape: Shape, attention: str) -> None:
        tensors = dict(random_tensors(shape))

        def joined(layer: int, *modules: str) -> jax.Array:
            return jnp.concatenate(
                [tensors.pop(f"model.layers.{layer}.{module}.weight") for module in modules]
            )

        blocks = [
            (
                joined(i, "input_layernorm"),
                joined(i, "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
                joined(i, "self_attn.o_proj"),
                joined(i, "post_attention_layernorm"),
                joined(i, "mlp.gate_proj", "mlp.up_proj"),
                joined(i, "mlp.down_proj"),
            )
            for i in range(shape.layers)
        ]
        self.weights, self.attention = (tensors[EMBEDDING], blocks, tensors[HEAD]), attention
        self.bytes_read = sum(w.nbytes for w in jax.tree.leaves(self.weights[1:]))

    def steps(self, prompts: np.ndarray, count: int) -> Iterator[int]:
        """Yields only the first step's token and the last's."""
        tokens, *state = _prefill(self.weights, prompts, prompts.shape[1] + count, self.attention)
        yield int(tokens[-1])
        for _ in range(count - 1):
            tokens, *state = _step(self.weights, tokens, *state, self.attention)
        yield int(tokens[-1])


@functools.partial(jax.jit, static_argnums=(2, 3))
def _prefill(weights: Any, ids: jax.Array, length: int, attention: str) -> Any:
    size = len(ids), -(-length // 128) * 128, KV_HEADS, weights[0].shape[1] // HEADS
    cache = [(jnp.zeros(size, jnp.bfloat16),) * 2] * len(weights[1])
    return _forward(weights, ids, cache, jnp.int32(0), attention)


@functools.partial(jax.jit, static_argnums=4, donate_argnums=2)
def _step(weights: Any, tokens: jax.Array, cache: Any, start: jax.Array, attention: str) -> Any:
    return _forward(weights, tokens[:, None], cache, start, attention)


def _forward(weights: Any, ids: jax.Array, cache: Any, start: jax.Array, attention: str) -> Any:
    embedding, blocks, head = weights
    x, layers = embedding[ids], []
    for block, layer in zip(blocks, cache, strict=True):
        x, layer = _block(x, block, layer, start, attention)
        layers.append(layer)
    tokens = jquant.sample(_norm(x[:, -1], 1) @ head.T, 0, step=start, top_p=TOP_P)
    return tokens, layers, start + ids.shape[1]


@functools.partial(jax.jit, static_argnums=4)
def _block(x: jax.Array, block: Any, cache: Any, start: jax.Array, attention: Any) -> Any:
    first_gain, qkv, out, second_gain, gate_up, down = block
    batch, time, hidden = x.shape
    heads = (_norm(x, first_gain) @ qkv.T).reshape(batch, time, -1, hidden // HEADS)
    q, k, v = jnp.split(heads, [HEADS, HEADS + KV_HEADS], axis=2)
    q, k = _rope(q, start), _rope(k, start)
    keys, values = (
        jax.lax.dynamic_update_slice_in_dim(stored, new, start, axis=1)
        for stored, new in zip(cache, (k, v), strict=True)
    )
    attend = functools.partial(jax.nn.dot_product_attention, q, implementation=attention)
    if time > 1:  # A prompt: the cache was empty.
        mixed = attend(k, v, is_causal=True)
    else:
        mixed = attend(keys, values, key_value_seq_lengths=jnp.full(batch, start + 1))
    x += mixed.reshape(x.shape) @ out.T
    gate, up = jnp.split(_norm(x, second_gain) @ gate_up.T, 2, axis=-1)
    return x + (jax.nn.silu(gate) * up) @ down.T, (keys, values)


def _norm(x: jax.Array, gain: Any) -> jax.Array:
    wide = x.astype(jnp.float32)
    scale = jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + EPSILON)
    return (wide * scale).astype(x.dtype) * gain


def _rope(x: jax.Array, start: jax.Array) -> jax.Array:
    frequencies = ROPE_THETA ** -jnp.linspace(0, 1, x.shape[-1] // 2, endpoint=False)
    angles = (start + jnp.arange(x.shape[1]))[:, None, None] * frequencies
    (a, b), cos, sin = jnp.split(x, 2, axis=-1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)
