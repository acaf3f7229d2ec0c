"""Qwen3: Qwen2 with a norm on each head's queries and keys, in place of the biases."""

from jquant.models.architectures import llama, qwen2
from jquant.models.config import Config
from jquant.models.spec import ModelSpec

CLASS = "Qwen3ForCausalLM"
DEFAULTS = qwen2.DEFAULTS | {"head_dim": 128}


def spec(config: Config) -> ModelSpec:
    return qwen2.model(config, llama.block(config, mlp_bias=False, qk_norm=True))
