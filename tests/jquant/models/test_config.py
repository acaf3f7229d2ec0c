import json

import pytest

from jquant.models.families import read_spec
from jquant.quantization.recipe import Recipe
from tests.support import goldens, tiny


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma2"}, "gemma2"),
        ({"model_type": None}, "model_type None"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"rope_scaling": {"type": "dynamic"}}, "factor must be a positive number"),
        ({"rope_parameters": {"rope_type": "su", "factor": 2}}, "rope_type 'su'"),
        ({"rope_parameters": {"rope_type": "default"}, "rope_scaling": {"type": "ntk"}}, "ntk"),
        ({"rope_scaling": {"type": "longrope", "short_factor": [1]}}, "short_factor must list 8"),
        ({"rope_scaling": {"mrope_section": [2, 3, 3]}}, "mrope_section"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 1}}}, "for all layers"),
        ({"rope_parameters": {"partial_rotary_factor": 0.2}}, "even number of the 16"),
        ({"rope_scaling": {"factor": 2}}, "no rope_type"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor"),
        ({"partial_rotary_factor": 2}, "partial_rotary_factor"),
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


@pytest.mark.parametrize(
    ("kind", "limit"), [("linear", 512), ("llama3", 128), ("yarn", 512), ("dynamic", 512)]
)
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


def golden_config(name):
    return json.loads((goldens.family(name) / "config.json").read_text())


def test_smollm3_defaults_follow_transformers():
    config = golden_config("smollm3_dense")
    for key in "no_rope_layers", "layer_types", "tie_word_embeddings":
        del config[key]
    changes = {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 8}
    spec = read_spec(config | changes)
    assert [any(block.mixer.frequencies) for block in spec.blocks] == [True, False, True, False]
    assert (spec.windows, spec.tied) == ((None, 8, None, 8), True)


GEMMA3_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}


@pytest.mark.parametrize(
    ("name", "dropped", "added"),
    [
        ("gemma3_ct_4bit", ["rope_scaling"], {"rope_parameters": GEMMA3_ROPES}),
        (
            "gemma4_moe_ct_4bit",
            ["global_head_dim", "num_global_key_value_heads", "rope_parameters"],
            {"per_layer_config": {"02": {"head_dim": 32, "num_key_value_heads": 1}}},
        ),
        ("qwen3_5_moe_ct_4bit", ["layer_types", "num_experts"], {"num_local_experts": 4}),
        ("gpt_oss_dense", ["layer_types", "attention_bias", "rope_theta", "swiglu_limit"], {}),
    ],
)
def test_other_spellings_and_defaults_mean_the_same(name, dropped, added):
    config = golden_config(name)
    text = config.get("text_config", config)
    other = {key: value for key, value in text.items() if key not in dropped} | added
    assert read_spec(other).blocks == read_spec(config).blocks


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gemma3_ct_4bit", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3_ct_4bit", {"hidden_activation": "gelu"}, "hidden_activation 'gelu'"),
        ("gemma4_moe_ct_4bit", {"use_bidirectional_attention": "all"}, "bidirectional"),
        ("gemma4_moe_ct_4bit", {"num_kv_shared_layers": 1}, "no full_attention layer a cache"),
        ("gemma4_moe_ct_4bit", {"per_layer_config": {"1": {"skip": ["mlp"]}}}, "has skip"),
        ("qwen3_5_ct_4bit", {"linear_num_key_heads": 7}, "multiple of linear_num_key_heads"),
        ("qwen3_moe_ct_4bit", {"num_experts_per_tok": 7}, "num_experts_per_tok .* 1 to 6"),
        ("qwen3_moe_ct_4bit", {"mlp_only_layers": "0"}, "mlp_only_layers"),
    ],
)
def test_each_family_refuses_what_it_does_not_implement(name, changes, message):
    config = golden_config(name)
    with pytest.raises(ValueError, match=message):
        read_spec(config.get("text_config", config) | changes)


def test_qwen3_moe_may_have_plain_layers():
    changes = {"num_hidden_layers": 6, "decoder_sparse_step": 2, "mlp_only_layers": [3]}
    blocks = read_spec(golden_config("qwen3_moe_ct_4bit") | changes).blocks
    assert [i for i, block in enumerate(blocks) if block.experts] == [1, 5]
