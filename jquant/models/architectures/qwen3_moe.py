"""Qwen3 with experts in place of the MLP, in all its layers or in some."""

from jquant.models.architectures import llama, mixtral, qwen2
from jquant.models.config import Config
from jquant.models.spec import BlockSpec, ModelSpec

CLASS = "Qwen3MoeForCausalLM"
DEFAULTS = qwen2.DEFAULTS | {
    "num_key_value_heads": 4,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}


def spec(config: Config) -> ModelSpec:
    mixer, normalize = llama.attention(config, qk_norm=True), config.flag("norm_topk_prob")
    experts = mixtral.experts(config, "moe_intermediate_size", normalize=normalize)
    step, plain = (
        config.count("decoder_sparse_step", default=1),
        config.get("mlp_only_layers") or [],
    )
    if not isinstance(plain, list) or any(type(layer) is not int for layer in plain):
        raise ValueError(f"config.json: mlp_only_layers must list layers' indices; got {plain!r}.")

    def block(layer: int) -> BlockSpec:
        if layer in plain or (layer + 1) % step:
            return BlockSpec(mixer, llama.mlp(config))
        return BlockSpec(mixer, None, experts=experts)

    windows = config.windows(config.flag("use_sliding_window"), [True] * config.layers)
    return llama.model(config, (block(i).with_mixer(window=w) for i, w in enumerate(windows)))
