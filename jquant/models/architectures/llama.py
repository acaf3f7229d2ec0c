"""Llama, and the parts that its relatives start from."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from jquant.layers.attention import Attention
from jquant.layers.mlp import GatedMLP
from jquant.layers.norm import Norm
from jquant.models import rope_config
from jquant.models.config import Config
from jquant.models.spec import BlockSpec, ModelSpec

CLASS = "LlamaForCausalLM"
DEFAULTS = {"rms_norm_eps": 1e-6, "rope_theta": 10000.0, "max_position_embeddings": 2048}

# Settings that would change the logits, with the values that are implemented.
_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "rope_interleaved": (False,),
    "rope_traditional": (False,),
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "clip_qkv": (),
    "dual_chunk_attention_config": (),
    "mrope_section": (),
    "llama_4_scaling_beta": (),
}
_WIDEST_HEAD = 65536


def spec(config: Config) -> ModelSpec:
    config.per_layer("layer_types", ("full_attention",), ["full_attention"] * config.layers)
    return model(config, [block(config)] * config.layers)


def block(config: Config, mlp_bias: bool | None = None, **changes: Any) -> BlockSpec:
    """Llama's block, with `changes` to the fields of its `Attention`."""
    mixer = attention(config, **changes)
    bias = config.flag("mlp_bias") if mlp_bias is None else mlp_bias
    return BlockSpec(mixer, mlp(config, bias=bias))


def attention(config: Config, **changes: Any) -> Attention:
    config.require(_IMPLEMENTED)
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", default=heads)
    head_dim = config.count("head_dim", default=hidden // heads, most=_WIDEST_HEAD)
    if heads % kv_heads:
        raise ValueError(
            f"config.json: num_attention_heads ({heads}) must be a multiple of "
            f"num_key_value_heads ({kv_heads})."
        )
    if head_dim % 2:
        raise ValueError(f"config.json: head_dim must be even, for rope; got {head_dim}.")
    sizes, bias = (heads, kv_heads, head_dim), config.flag("attention_bias")
    rope, first = rope_config.read_rope(config, head_dim), norm(config, "input_layernorm")
    mixer = Attention(hidden, first, *sizes, head_dim**-0.5, rope, None, bias, bias)
    return dataclasses.replace(mixer, **changes)


def mlp(config: Config, width: str = "intermediate_size", **changes: Any) -> GatedMLP:
    """`width` is the key that gives it."""
    before = norm(config, "post_attention_layernorm")
    usual = GatedMLP(config.count("hidden_size"), before, config.count(width))
    return dataclasses.replace(usual, **changes)


def norm(config: Config, path: str, adds_one: bool = False) -> Norm:
    return Norm(path, config.positive("rms_norm_eps"), adds_one)


def model(config: Config, blocks: Iterable[BlockSpec], **changes: Any) -> ModelSpec:
    """Llama's embedding, norm and head around `blocks`, with `changes` to the `ModelSpec`."""
    dtype = config.get("dtype") or config.get("torch_dtype")
    usual = ModelSpec(
        model_type=config["model_type"],
        vocab_size=config.count("vocab_size"),
        hidden_size=config.count("hidden_size"),
        context_limit=rope_config.context_limit(config),
        norm=norm(config, "norm"),
        blocks=tuple(blocks),
        tied=config.flag("tie_word_embeddings"),
        stored_dtype=dtype if isinstance(dtype, str) else None,
    )
    return dataclasses.replace(usual, **changes)
