"""Gemma 3: norms before and after each sublayer, GELU, and five sliding layers to a full one."""

from collections.abc import Iterable
from typing import Any

from jquant.layers.norm import Norm
from jquant.models.architectures import llama
from jquant.models.config import Config
from jquant.models.naming import Naming
from jquant.models.spec import BlockSpec, ModelSpec

CLASS = "Gemma3ForCausalLM"
_TOWERS = "vision_tower.", "multi_modal_projector.", "model.vision_tower.", "model.multi_modal_"
WRAPPER = Naming("language_model.model.", "language_model.lm_head.", skipped=_TOWERS)
DEFAULTS = {
    "vocab_size": 262208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "tie_word_embeddings": True,
}
FULL, SLIDING = "full_attention", "sliding_attention"


def spec(config: Config) -> ModelSpec:
    norm, ropes = llama.norm(config, "norm", adds_one=True), config.section("rope_parameters")
    if ropes.keys() - {FULL, SLIDING}:
        raise ValueError(f"config.json: rope_parameters must be keyed by layer type; got {ropes}.")
    local = {"rope_theta": config["rope_local_base_freq"], "rope_scaling": None}
    own = {FULL: config, SLIDING: config | local}
    scale = config.positive("query_pre_attn_scalar") ** -0.5
    blocks = {
        kind: block(Config(own[kind], rope_parameters=ropes.get(kind)), kind, norm, scale=scale)
        for kind in own
    }
    return model(config, (blocks[kind] for kind in layer_types(config)), norm)


def layer_types(config: Config) -> list[str]:
    period = config.count("sliding_window_pattern", default=6)
    usual = [SLIDING if (layer + 1) % period else FULL for layer in range(config.layers)]
    return config.per_layer("layer_types", (FULL, SLIDING), usual)


def block(config: Config, kind: str, norm: Norm, **changes: Any) -> BlockSpec:
    config.require({"hidden_activation": ("gelu_pytorch_tanh",)})
    slides = kind == SLIDING and config.get("sliding_window") is not None
    mixer = llama.attention(
        config.without("hidden_act", "final_logit_softcapping"),
        norm=norm.at("input_layernorm"),
        post_norm=norm.at("post_attention_layernorm"),
        qk_norm=True,
        window=config.count("sliding_window") if slides else None,
        **changes,
    )
    before, after = norm.at("pre_feedforward_layernorm"), norm.at("post_feedforward_layernorm")
    return BlockSpec(mixer, llama.mlp(config, norm=before, post_norm=after, activation="gelu"))


def model(config: Config, blocks: Iterable[BlockSpec], norm: Norm, **changes: Any) -> ModelSpec:
    cap = "final_logit_softcapping"
    return llama.model(
        config.without(
            "rope_parameters", "rope_scaling"
        ),  # Its context limit is stretched already.
        blocks,
        norm=norm,
        embedding_scale=config.count("hidden_size") ** 0.5,
        logits_cap=None if config.get(cap) is None else config.positive(cap),
        overflows_float16=True,
        **changes,
    )
