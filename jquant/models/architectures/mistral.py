"""Mistral: Llama with a sliding window, and never a bias."""

from jquant.models.architectures import llama
from jquant.models.config import Config
from jquant.models.spec import ModelSpec

CLASS = "MistralForCausalLM"
DEFAULTS = llama.DEFAULTS | {"max_position_embeddings": 131072, "sliding_window": 4096}


def spec(config: Config) -> ModelSpec:
    block = llama.block(config, mlp_bias=False, qkv_bias=False, output_bias=False)
    windows = config.windows(True, [True] * config.layers)
    return llama.model(config, (block.with_mixer(window=window) for window in windows))
