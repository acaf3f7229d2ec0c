"""Granite 3: Llama with constant factors on the embeddings, scores, residuals and logits."""

import dataclasses

from jquant.models.architectures import llama
from jquant.models.config import Config
from jquant.models.spec import ModelSpec

CLASS = "GraniteForCausalLM"
DEFAULTS = llama.DEFAULTS | {
    "embedding_multiplier": 1.0,
    "attention_multiplier": 1.0,
    "residual_multiplier": 1.0,
    "logits_scaling": 1.0,
}


def spec(config: Config) -> ModelSpec:
    block = llama.block(config, scale=config.positive("attention_multiplier"))
    block = dataclasses.replace(block, residual_scale=config.positive("residual_multiplier"))
    return llama.model(
        config,
        [block] * config.layers,
        embedding_scale=config.positive("embedding_multiplier"),
        logits_divisor=config.positive("logits_scaling"),
    )
