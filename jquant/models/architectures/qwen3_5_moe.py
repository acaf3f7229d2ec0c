"""Qwen3.5 with experts, beside a shared expert that has a gate of its own."""

from jquant.models.architectures import llama, mixtral, qwen3_5
from jquant.models.config import Config
from jquant.models.naming import Naming
from jquant.models.spec import ModelSpec

CLASS = "Qwen3_5MoeForCausalLM"
WRAPPER = qwen3_5.WRAPPER
DEFAULTS = qwen3_5.DEFAULTS | {
    "num_key_value_heads": 2,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts": 256,
    "num_experts_per_tok": 8,
}


def spec(config: Config) -> ModelSpec:
    config.require({"mlp_only_layers": ([],)})
    norm = qwen3_5.mlp_norm(config)
    shared = llama.mlp(
        config,
        "shared_expert_intermediate_size",
        norm=norm,
        path="mlp.shared_expert",
        output_gate="mlp.shared_expert_gate",
    )
    mlps = {"mlp": shared, "experts": mixtral.experts(config, "moe_intermediate_size", norm=norm)}
    return qwen3_5.model(config, mlps, naming=Naming(experts="stacked"))
