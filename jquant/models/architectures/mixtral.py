"""Mixtral: Mistral with experts in place of the MLP. Other families' experts start from these."""

import dataclasses
from typing import Any

from jquant.layers.experts import Experts
from jquant.models.architectures import llama
from jquant.models.config import Config
from jquant.models.naming import Naming
from jquant.models.spec import BlockSpec, ModelSpec

CLASS = "MixtralForCausalLM"
DEFAULTS = llama.DEFAULTS | {
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "num_experts": 8,
    "num_experts_per_tok": 2,
}
_NAMING = Naming(
    renamed=(
        (".mlp.", ".block_sparse_moe."),
        (".gate_proj.", ".w1."),
        (".down_proj.", ".w2."),
        (".up_proj.", ".w3."),
    )
)
_MOST_EXPERTS = 65536


def spec(config: Config) -> ModelSpec:
    mixer = llama.attention(config, qkv_bias=False, output_bias=False)
    block = BlockSpec(mixer, None, experts=experts(config, "intermediate_size"))
    windows = config.windows(True, [True] * config.layers)
    return llama.model(config, (block.with_mixer(window=w) for w in windows), naming=_NAMING)


def experts(
    config: Config, width: str, chosen: str = "num_experts_per_tok", **changes: Any
) -> Experts:
    """`width` and `chosen` are the keys that give them. The count has two spellings."""
    key = "num_experts" if config.get("num_local_experts") is None else "num_local_experts"
    count, before = (
        config.count(key, most=_MOST_EXPERTS),
        llama.norm(config, "post_attention_layernorm"),
    )
    sizes = config.count(width), count, config.count(chosen, most=count)
    return dataclasses.replace(Experts(config.count("hidden_size"), before, *sizes), **changes)
