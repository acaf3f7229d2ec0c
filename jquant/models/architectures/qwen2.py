"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values. Its last layers may slide."""

from jquant.models.architectures import llama
from jquant.models.config import Config
from jquant.models.spec import BlockSpec, ModelSpec

CLASS = "Qwen2ForCausalLM"
DEFAULTS = llama.DEFAULTS | {
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


def spec(config: Config) -> ModelSpec:
    return model(config, llama.block(config, mlp_bias=False, qkv_bias=True, output_bias=False))


def model(config: Config, block: BlockSpec) -> ModelSpec:
    first = config.count("max_window_layers", default=config.layers, least=0)
    slides = [layer >= first for layer in range(config.layers)]
    windows = config.windows(config.flag("use_sliding_window"), slides)
    return llama.model(config, (block.with_mixer(window=window) for window in windows))
