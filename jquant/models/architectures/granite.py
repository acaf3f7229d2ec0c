"""Granite 3: Llama with constant factors on the embeddings, scores, residuals and logits."""

from typing import Any

from jquant.models.architectures import llama
from jquant.models.config import Config
from jquant.models.spec import BlockSpec, ModelSpec

CLASS = "GraniteForCausalLM"
DEFAULTS = llama.DEFAULTS | {
    "embedding_multiplier": 1.0,
    "attention_multiplier": 1.0,
    "residual_multiplier": 1.0,
    "logits_scaling": 1.0,
}


def spec(config: Config) -> ModelSpec:
    return model(config, llama.block(config))


def model(config: Config, block: BlockSpec, **changes: Any) -> ModelSpec:
    block = block.with_mixer(scale=config.positive("attention_multiplier"))
    block = block.replace(residual_scale=config.positive("residual_multiplier"))
    return llama.model(
        config,
        [block] * config.layers,
        input_scale=config.positive("embedding_multiplier"),
        logits_divisor=config.positive("logits_scaling"),
        **changes,
    )
