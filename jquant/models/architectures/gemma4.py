"""Gemma 4: Gemma 3 with wider full heads, and perhaps per-layer embeddings, experts beside the MLP,
and last layers that read an earlier one's cache. Its norms do not add one.
"""

import dataclasses

from jquant.formats.wrappers import TEXT_PREFIX
from jquant.layers.layer_embeddings import EmbeddingGate, LayerEmbeddings
from jquant.layers.norm import Norm
from jquant.models.architectures import gemma3, llama, mixtral
from jquant.models.architectures.gemma3 import FULL, SLIDING
from jquant.models.config import Config
from jquant.models.naming import Naming
from jquant.models.spec import BlockSpec, ModelSpec

CLASS = "Gemma4ForCausalLM"
_TOWERS = "vision_tower", "audio_tower", "embed_vision", "embed_audio"
WRAPPER = Naming(TEXT_PREFIX, skipped=tuple(f"model.{name}." for name in _TOWERS))
DEFAULTS = gemma3.DEFAULTS | {
    "vocab_size": 262144,
    "sliding_window": 512,
    "global_head_dim": 512,
    "vocab_size_per_layer_input": 262144,
    "hidden_size_per_layer_input": 256,
}
_ROPES = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_PER_LAYER_KEYS = {"head_dim", "num_key_value_heads", "intermediate_size", "sliding_window"}


def spec(config: Config) -> ModelSpec:
    config.require({"use_bidirectional_attention": ("vision", False)})
    norm, hidden = llama.norm(config, "norm"), config.count("hidden_size")
    kinds = [*gemma3.layer_types(config)[:-1], FULL]  # As in transformers.
    blocks = [_block(_of_layer(config, i, kind), kind, norm) for i, kind in enumerate(kinds)]
    naming = Naming(skipped=_share_caches(config, blocks, kinds), experts="stacked")
    embeddings = None
    if size := config.count("hidden_size_per_layer_input", default=0, least=0):
        gate = EmbeddingGate(hidden, size, norm.at("post_per_layer_input_norm"))
        blocks = [block.replace(embedding_gate=gate) for block in blocks]
        sizes = config.count("vocab_size_per_layer_input"), hidden, config.layers, size
        embeddings = LayerEmbeddings(*sizes, norm.at("per_layer_projection_norm"))
    return gemma3.model(config, blocks, norm, layer_embeddings=embeddings, naming=naming)


def _first_sharing(config: Config) -> int:
    shared = config.count("num_kv_shared_layers", default=0, least=0, most=config.layers - 1)
    return config.layers - shared


def _of_layer(config: Config, layer: int, kind: str) -> Config:
    """The settings of one layer. Newer files list the full layers' sizes in `per_layer_config`."""
    own = Config()
    if "per_layer_config" in config:
        listed = config.section("per_layer_config")  # Its keys may have leading zeros.
        own = listed.section(next((k for k in listed if k.lstrip("0") == str(layer or "")), ""))
        if unknown := own.keys() - _PER_LAYER_KEYS:
            raise ValueError(
                f"config.json: per_layer_config has {min(unknown)}, which is not implemented."
            )
    elif kind == FULL:
        own["head_dim"] = config.count("global_head_dim")
        if config.flag("attention_k_eq_v") and config.get("num_global_key_value_heads") is not None:
            own["num_key_value_heads"] = config.count("num_global_key_value_heads")
    ropes = config.section("rope_parameters") or _ROPES
    if kind not in ropes:
        raise ValueError(f"config.json: rope_parameters has no entry for {kind}.")
    own = Config(config.without("use_bidirectional_attention") | own, rope_parameters=ropes[kind])
    if config.flag("use_double_wide_mlp") and layer >= _first_sharing(config):
        own["intermediate_size"] = 2 * own.count("intermediate_size")
    return own


def _block(config: Config, kind: str, norm: Norm) -> BlockSpec:
    keys_as_values = kind == FULL and config.flag("attention_k_eq_v")
    block = gemma3.block(
        config, kind, norm, scale=1.0, value_norm=True, keys_as_values=keys_as_values
    ).replace(output_scale=True)
    if not config.flag("enable_moe_block"):
        return block
    experts = mixtral.experts(
        config,
        "moe_intermediate_size",
        "top_k_experts",
        norm=norm.at("pre_feedforward_layernorm_2"),
        post_norm=norm.at("post_feedforward_layernorm_2"),
        activation="gelu",
        path="experts",
        router="router.proj",
        router_scales=True,
    )
    assert block.mlp is not None
    mlp = dataclasses.replace(block.mlp, post_norm=norm.at("post_feedforward_layernorm_1"))
    return block.replace(mlp=mlp, experts=experts, sum_norm=block.mlp.post_norm)


def _share_caches(config: Config, blocks: list[BlockSpec], kinds: list[str]) -> tuple[str, ...]:
    """Changes `blocks`, and names the weights that the files may still hold for them in vain."""
    first, idle = _first_sharing(config), []
    last = {kind: layer for layer, kind in enumerate(kinds[:first])}
    for layer, kind in list(enumerate(kinds))[first:]:
        if kind not in last:
            raise ValueError(f"config.json: num_kv_shared_layers leaves no {kind} layer a cache.")
        blocks[layer] = blocks[layer].with_mixer(cache_of=last[kind])
        blocks[last[kind]] = blocks[last[kind]].with_mixer(shares_cache=True)
        idle += [f"model.layers.{layer}.self_attn.{name}" for name in ("k_", "v_")]
    return tuple(idle)
