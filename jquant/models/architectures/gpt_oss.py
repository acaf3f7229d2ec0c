"""gpt-oss: experts with biases and a clamped activation, attention sinks, and windows in turn."""

from jquant.models.architectures import llama, mixtral
from jquant.models.config import Config
from jquant.models.naming import Naming
from jquant.models.spec import BlockSpec, ModelSpec
from jquant.ops.experts import ClampedSwiGLU

CLASS = "GptOssForCausalLM"
DEFAULTS = {
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
    "max_position_embeddings": 131072,
    "head_dim": 64,
    "num_key_value_heads": 8,
    "attention_bias": True,
    "sliding_window": 128,
    "num_experts": 128,
    "num_experts_per_tok": 4,
    "swiglu_limit": 7.0,
    "swiglu_alpha": 1.702,
}
_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def spec(config: Config) -> ModelSpec:
    config = config.without("hidden_act")
    if not config.get("rope_parameters") and not config.get("rope_scaling"):
        config["rope_parameters"] = _YARN
    activation = ClampedSwiGLU(config.positive("swiglu_limit"), config.positive("swiglu_alpha"))
    experts = mixtral.experts(
        config, "intermediate_size", bias=True, activation=activation, router="mlp.router"
    )
    block = BlockSpec(llama.attention(config, sinks=True), None, experts=experts)
    windows = config.windows(True, [layer % 2 == 0 for layer in range(config.layers)])
    blocks = (block.with_mixer(window=window) for window in windows)
    return llama.model(config, blocks, naming=Naming(experts="interleaved"))
