"""Qwen3.5: gated delta nets, with gated attention in every fourth layer. Its norms add one."""

from typing import Any

from jquant.formats.wrappers import TEXT_PREFIX
from jquant.layers.delta_net import DeltaNet
from jquant.layers.norm import Norm
from jquant.models.architectures import llama
from jquant.models.config import Config
from jquant.models.naming import Naming
from jquant.models.spec import BlockSpec, ModelSpec

CLASS = "Qwen3_5ForCausalLM"
WRAPPER = Naming(TEXT_PREFIX, skipped=("model.visual.", "visual.", "mtp."))
DEFAULTS = llama.DEFAULTS | {
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "head_dim": 256,
    "num_key_value_heads": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}


def spec(config: Config) -> ModelSpec:
    return model(config, {"mlp": llama.mlp(config, norm=mlp_norm(config))})


def mlp_norm(config: Config) -> Norm:
    return llama.norm(config, "post_attention_layernorm", adds_one=True)


def model(config: Config, mlps: dict[str, Any], **changes: Any) -> ModelSpec:
    """`mlps` are the fields of a `BlockSpec` that follow its mixer."""
    config.require({"attn_output_gate": (True,)})
    for key in "rope_parameters", "rope_scaling":  # A text has one position on all three axes.
        config[key] = config.section(key).without("mrope_section")
    norm = llama.norm(config, "input_layernorm", adds_one=True)
    mixers: dict[str, Any] = {
        "full_attention": llama.attention(config, norm=norm, qk_norm=True, output_gate=True),
        "linear_attention": _delta_net(config, norm),
    }
    interval = config.count("full_attention_interval", default=4)
    usual = [list(mixers)[(layer + 1) % interval != 0] for layer in range(config.layers)]
    kinds = config.per_layer("layer_types", tuple(mixers), usual)
    blocks = (BlockSpec(mixers[kind], **mlps) for kind in kinds)
    return llama.model(config, blocks, norm=norm.at("norm"), **changes)


def _delta_net(config: Config, norm: Norm) -> DeltaNet:
    key_heads, key_dim, value_heads, value_dim, taps = (
        config.count(f"linear_{key}")
        for key in (
            "num_key_heads",
            "key_head_dim",
            "num_value_heads",
            "value_head_dim",
            "conv_kernel_dim",
        )
    )
    if value_heads % key_heads:
        raise ValueError(
            f"config.json: linear_num_value_heads ({value_heads}) must be a multiple of "
            f"linear_num_key_heads ({key_heads})."
        )
    hidden = config.count("hidden_size")
    return DeltaNet(hidden, norm, key_heads, key_dim, value_heads, value_dim, taps)
