"""The shapes of gpt-oss, Qwen3, Qwen3.5 and Gemma 4, with random weights made on the device."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jquant
from jquant.layers.linear import Matrix
from jquant.layers.module import Module
from jquant.models.families import read_spec
from jquant.models.spec import EMBEDDING, HEAD
from jquant.models.weights import build_decoder
from jquant.text.assets import Assets
from pallas_kernels import TILE_N, cdiv, nbytes

_SIZES = "num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads"
_WIDTHS = "hidden_size", "vocab_size", "intermediate_size", "moe_intermediate_size"
_DISTINCT_TILES = 16
# Layers add little to the stream, so tokens stay unlike each other and choose different experts.
_LAYER_SCALE = 0.25


def _config(model_type: str, *sizes: int, **others: Any) -> dict[str, Any]:
    common = {"model_type": model_type, "max_position_embeddings": 131072}
    return common | dict(zip(_SIZES, sizes, strict=True)) | others


# The encoding, and the config where it is not the family's default.
MODELS = {
    "gpt-oss-20b": (
        "mxfp4",
        _config("gpt_oss", 24, 2880, 64, 8, vocab_size=201088, intermediate_size=2880)
        | {"num_local_experts": 32},
    ),
    "Qwen3.5-35B-A3B": (
        "fp8",
        _config("qwen3_5_moe_text", 40, 2048, 16, 2, vocab_size=248320, moe_intermediate_size=512),
    ),
    "Qwen3.5-27B": (
        "int",
        _config("qwen3_5_text", 64, 5120, 24, 4, vocab_size=248320, intermediate_size=17408)
        | {"linear_num_value_heads": 48},
    ),
    "Gemma-4-31B": (
        "int",
        _config("gemma4_text", 60, 5376, 32, 16, vocab_size=262144, intermediate_size=21504)
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 4, "sliding_window": 1024}
        | {"hidden_size_per_layer_input": 0, "final_logit_softcapping": 30.0},
    ),
    "Qwen3-30B-A3B": (
        "int",
        _config("qwen3_moe", 48, 2048, 32, 4, vocab_size=151936, moe_intermediate_size=768)
        | {"head_dim": 128, "norm_topk_prob": True},
    ),
}


@dataclasses.dataclass(frozen=True)
class FamilyShape:
    """For a trial on a CPU, `layers` keeps so many, and `shrink` divides widths and lengths."""

    name: str
    layers: int | None = None
    shrink: int = 1

    @property
    def config(self) -> dict[str, Any]:
        config = dict(MODELS[self.name][1])
        if self.shrink > 1:
            config |= {k: 128 * cdiv(config[k], 128 * self.shrink) for k in _WIDTHS if k in config}
        if self.layers is not None:
            config["num_hidden_layers"] = self.layers
            if "qwen3_5" in config["model_type"]:  # Even two layers then have one of each kind.
                config["full_attention_interval"] = min(self.layers, 4)
        return config


def random_model(shape: FamilyShape) -> jquant.LanguageModel:
    """In bfloat16, with quantized layers. As in gpt-oss's files, MXFP4 is for experts alone."""
    spec, encoding = read_spec(shape.config), MODELS[shape.name][0]

    def tensor(seed: int, name: str, module: Module) -> Matrix:
        size = module.shape
        if name.endswith("bias") or len(size) == 1:
            return jnp.full(size, not name.endswith("bias"), jnp.bfloat16)
        if name == EMBEDDING:
            return _normal(seed, size, 1 / spec.embedding_scale)
        if module.role == "linear" and (encoding != "mxfp4" or len(size) == 3):
            return _quantized(seed, size, encoding)
        scale = _LAYER_SCALE if module.role == "linear" else 1
        return _normal(seed, size, scale * size[-1] ** -0.5)

    table = {n: m for n, m in spec.tensors().items() if not (spec.tied and n == HEAD)}
    # `from_pretrained` would hold a Checkpoint's tensors beside those that it joins from them.
    tensors = ((name, tensor(seed, name, table[name])) for seed, name in enumerate(table))
    decoder = build_decoder(spec, tensors, jnp.bfloat16, lambda _, tensor: tensor)
    return jquant.LanguageModel(decoder, Assets(shape.config, {}))


@functools.partial(jax.jit, static_argnums=1)
def _normal(seed: int, size: tuple[int, ...], scale: float) -> jax.Array:
    return (jax.random.normal(jax.random.key(seed), size) * scale).astype(jnp.bfloat16)


def _quantized(seed: int, size: tuple[int, ...], encoding: str) -> jquant.QuantizedArray:
    """Each tile of outputs is drawn from those of one small weight, so little has to be rounded."""
    *stack, n, k = size
    rows = _rounded(k, encoding)
    picks = np.random.default_rng(seed).integers(_DISTINCT_TILES, size=(*stack, n // TILE_N))
    return jax.tree.map(lambda tiles: _take(tiles, picks), rows)


_take = jax.jit(lambda tiles, picks: tiles[picks])


@functools.cache
def _rounded(k: int, encoding: str) -> jquant.QuantizedArray:
    dense = _normal(k, (_DISTINCT_TILES * TILE_N, k), _LAYER_SCALE * k**-0.5)
    return jquant.quantize(dense, encoding=encoding)


def step_bytes(model: jquant.LanguageModel, context: int) -> float:
    """What one row's decode step must read: the weights but for idle experts, and the cache."""
    decoder = model.decoder
    total = model.nbytes + nbytes(decoder.cache_shapes(1, context))
    for block, spec in zip(decoder.blocks, model.config.blocks, strict=True):
        if (experts := spec.experts) is not None:
            stacks = getattr(block, experts.joined), getattr(block, experts.writer)
            total -= nbytes(stacks) * (1 - experts.chosen / experts.count)
    return total if decoder.head is None else total - nbytes(decoder.embedding)
