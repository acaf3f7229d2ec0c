"""Tiny random models and a byte tokenizer, written as transformers would write them."""

import json

import numpy as np
import safetensors.numpy

import jquant

BOS, EOS, VOCAB = 256, 257, 258
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def config(model_type="llama", **changes):
    return {
        "model_type": model_type,
        "vocab_size": VOCAB,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 128,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500.0,
        "eos_token_id": EOS,
        "torch_dtype": "float16",
    } | changes


def weights(config, seed=0):
    rng, kind = np.random.default_rng(seed), config["model_type"]
    hidden, wide = config["hidden_size"], config["intermediate_size"]
    head_dim = config.get("head_dim", hidden // config["num_attention_heads"])
    q, kv = (config[f"num_{n}_heads"] * head_dim for n in ("attention", "key_value"))
    tensors = {"model.embed_tokens.weight": rng.normal(0, 0.3, (config["vocab_size"], hidden))}
    if not config.get("tie_word_embeddings"):
        tensors["lm_head.weight"] = rng.normal(0, 0.3, (config["vocab_size"], hidden))
    tensors["model.norm.weight"] = rng.uniform(0.5, 1.5, hidden)
    attention_bias, mlp_bias = config.get("attention_bias"), config.get("mlp_bias")
    qkv_bias = attention_bias or kind == "qwen2"
    linears = {
        "self_attn.q_proj": (q, hidden, qkv_bias),
        "self_attn.k_proj": (kv, hidden, qkv_bias),
        "self_attn.v_proj": (kv, hidden, qkv_bias),
        "self_attn.o_proj": (hidden, q, attention_bias),
        "mlp.gate_proj": (wide, hidden, mlp_bias),
        "mlp.up_proj": (wide, hidden, mlp_bias),
        "mlp.down_proj": (hidden, wide, mlp_bias),
    }
    norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
    if kind == "qwen3":
        norms |= {"self_attn.q_norm": head_dim, "self_attn.k_norm": head_dim}
    for layer in range(config["num_hidden_layers"]):
        for path, (n, k, biased) in linears.items():
            tensors[f"model.layers.{layer}.{path}.weight"] = rng.normal(0, k**-0.5, (n, k))
            if biased:
                tensors[f"model.layers.{layer}.{path}.bias"] = rng.normal(0, 0.5, n)
        for path, size in norms.items():
            tensors[f"model.layers.{layer}.{path}.weight"] = rng.uniform(0.5, 1.5, size)
    return {name: tensor.astype(np.float16) for name, tensor in tensors.items()}


def tokenizer_files(**settings):
    """Token i is byte i; encoding adds a BOS token."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    vocab = {chr(b): b for b in printable} | {chr(256 + i): b for i, b in enumerate(others)}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    text = {"Sequence": {"id": "A", "type_id": 0}}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": BOS, "content": "<s>", "special": True, **flags},
            {"id": EOS, "content": "</s>", "special": True, **flags},
        ],
        "truncation": {
            "direction": "Right",
            "max_length": 4,
            "strategy": "LongestFirst",
            "stride": 0,
        },
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, text],
            "pair": [text, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}},
        },
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    }
    settings = {"bos_token": {"content": "<s>"}, "eos_token": "</s>", **settings}
    return as_files({"tokenizer.json": tokenizer, "tokenizer_config.json": settings})


def as_files(objects):
    return {name: json.dumps(value).encode() for name, value in objects.items()}


def write(folder, config, tensors=None, files=None):
    folder.mkdir(exist_ok=True)
    tensors = weights(config) if tensors is None else tensors
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    for name, content in (as_files({"config.json": config}) | (files or {})).items():
        (folder / name).write_bytes(content)
    return folder


def model(config, tensors=None, files=None, **options):
    tensors = weights(config) if tensors is None else tensors
    checkpoint = jquant.Checkpoint(tensors, config=config, files=files)
    return jquant.LanguageModel.from_pretrained(checkpoint, **{"dtype": "float32", **options})


def dense_weights(model):
    """What the reference decoder needs of a model that may be quantized."""
    return {
        name: w.dequantize("float32") if isinstance(w, jquant.QuantizedArray) else w
        for name, w in model.to_checkpoint().items()
    }


def token_ids(*shape, seed=1):
    return np.random.default_rng(seed).integers(0, BOS, shape, np.int32)
