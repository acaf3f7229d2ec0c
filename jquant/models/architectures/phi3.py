"""Phi-3 and Phi-4: Mistral with fused projections in its files."""

import dataclasses

from jquant.models.architectures import llama, mistral
from jquant.models.config import Config
from jquant.models.naming import Naming
from jquant.models.spec import ModelSpec

CLASS = "Phi3ForCausalLM"
DEFAULTS = llama.DEFAULTS | {
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
}


def spec(config: Config) -> ModelSpec:
    for key in "rope_parameters", "rope_scaling":
        rope = config.section(key)
        if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # Its earlier names here.
            config[key] = rope | {"rope_type": "longrope"}
    return dataclasses.replace(mistral.spec(config), naming=Naming(fused=True))
