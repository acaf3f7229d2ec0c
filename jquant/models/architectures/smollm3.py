"""SmolLM3: Llama with no rope in some layers, by default every fourth. Those layers may slide."""

from jquant.layers.rope import Rope
from jquant.models.architectures import llama
from jquant.models.config import Config
from jquant.models.spec import ModelSpec

CLASS = "SmolLM3ForCausalLM"
DEFAULTS = llama.DEFAULTS | {
    "rope_theta": 2e6,
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "tie_word_embeddings": True,
}


def spec(config: Config) -> ModelSpec:
    with_rope = llama.block(config)
    without = with_rope.with_mixer(rope=Rope((0.0,) * len(with_rope.mixer.rope.frequencies)))
    interval = config.count("no_rope_layer_interval", default=4)
    usual = [(layer + 1) % interval != 0 for layer in range(config.layers)]
    has_rope = config.per_layer("no_rope_layers", (0, 1), usual)  # Despite its name, 1 means rope.
    windows = config.windows(config.flag("use_sliding_window"), [not rope for rope in has_rope])
    blocks = (
        (with_rope if rope else without).with_mixer(window=window)
        for rope, window in zip(has_rope, windows, strict=True)
    )
    return llama.model(config, blocks)
