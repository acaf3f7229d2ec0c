import pytest

from jquant.models.families import read_spec
from jquant.quantization.recipe import Recipe
from tests.support import tiny


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma2"}, "gemma2"),
        ({"model_type": None}, "model_type None"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2}}, "yarn"),
        ({"rope_parameters": {"rope_type": "default"}, "rope_scaling": {"type": "yarn"}}, "yarn"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 1}}}, "for all layers"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor 0.5"),
        ({"rope_scaling": {"factor": 2}}, "no rope_type"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"layer_types": ["full_attention"]}, "the 2 layers"),
        ({"num_key_value_heads": 3}, "multiple of num_key_value_heads"),
        ({"head_dim": 15}, "even"),
        ({"hidden_size": "64"}, "hidden_size must be an integer"),
        ({"vocab_size": None}, "vocab_size"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings must be true or false"),
        ({"attention_bias": [0]}, "attention_bias must be true or false"),
        ({"model_type": ["llama"]}, "not implemented"),
        ({"rms_norm_eps": -1}, "rms_norm_eps"),
    ],
)
def test_what_would_give_wrong_logits_is_refused_by_name(changes, message):
    with pytest.raises(ValueError, match=message):
        read_spec(tiny.config() | changes)


@pytest.mark.parametrize(
    ("model_type", "listed", "family"),
    [
        ("llama", "LlamaModel", "llama"),
        ("llama", "MistralForCausalLM", "llama"),
        ("mistral", "MinistralForCausalLM", "mistral"),
        (None, "LLaMAForCausalLM", "llama"),
    ],
)
def test_model_type_decides_as_in_transformers(model_type, listed, family):
    assert read_spec(tiny.config(model_type, architectures=[listed])).model_type == family


@pytest.mark.parametrize(("kind", "limit"), [("linear", 512), ("llama3", 128)])
def test_the_context_limit_scales_as_in_vllm(kind, limit):
    scaling = {"rope_type": kind, "factor": 4, "low_freq_factor": 1, "high_freq_factor": 4}
    assert read_spec(tiny.config(rope_scaling=scaling)).context_limit == limit


def test_both_dialects_mean_the_same():
    scaling = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "rope_type": "llama3"}
    old = tiny.config(rope_theta=5e5, rope_scaling=scaling, torch_dtype="bfloat16")
    new = tiny.config(rope_parameters={**scaling, "rope_theta": 5e5}, dtype="bfloat16")
    del new["rope_theta"], new["torch_dtype"]
    assert read_spec(old) == read_spec(new) != read_spec(tiny.config(rope_theta=5e5))


@pytest.mark.parametrize(
    ("config", "windows"),
    [
        (tiny.config("llama", sliding_window=4), (None, None)),
        (tiny.config("mistral"), (4096, 4096)),
        (tiny.config("mistral", sliding_window=None), (None, None)),
        (tiny.config("qwen2", sliding_window=4, max_window_layers=0), (None, None)),
        (tiny.config("qwen2", sliding_window=4, use_sliding_window=True), (None, None)),
        (tiny.config("qwen3", use_sliding_window=True, max_window_layers=1), (None, 4096)),
    ],
)
def test_windows_follow_transformers(config, windows):
    assert read_spec(config).windows == windows


@pytest.mark.parametrize(
    ("hidden", "wide", "expected"), [(256, 512, 128), (576, 1536, 64), (128, 224, 32), (72, 64, 32)]
)
def test_auto_group_size(hidden, wide, expected):
    config = read_spec(tiny.config(hidden_size=hidden, intermediate_size=wide))
    assert config.settle(Recipe(4, None, "auto")).group_size == expected
