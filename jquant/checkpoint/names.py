"""The names of a checkpoint's files."""

import re

WEIGHTS, INDEX = ".safetensors", ".safetensors.index.json"
GGUF = ".gguf"
OTHER_WEIGHTS = (".bin", ".pt", ".pth", ".ckpt", ".pkl", ".h5", ".msgpack", ".onnx")
# Prefixes of AutoGPTQ's own repack cache, of LoRA adapters and of hidden files.
NEVER_THE_MODEL = ("autogptq_model", "adapter_model", ".")

CONFIG = "config.json"
SETTINGS_FILES = ("quantize_config.json", "quant_config.json")
MODELOPT_SETTINGS = "hf_quant_config.json"  # It counts only if no other file has settings.

TEMPLATES = "additional_chat_templates"  # The only subfolder that is loaded and saved.
_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "tokenizer.model",
    "spiece.model",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
)
_MODEL_FILES = ("generation_config.json", "preprocessor_config.json", "processor_config.json")


def is_plain(name: str) -> bool:
    """Whether a name is that of a visible file in the checkpoint's folder, or of a template."""
    return bool(re.fullmatch(rf"[^./\\\0][^/\\\0]*|{TEMPLATES}/[^./\\\0][^/\\\0]*\.jinja", name))


def is_template(name: str) -> bool:
    return name.startswith(f"{TEMPLATES}/") and is_plain(name)


def is_tokenizer_file(name: str) -> bool:
    return name in _TOKENIZER_FILES or is_template(name)


def is_companion(name: str) -> bool:
    """Whether a file is loaded into `Checkpoint.files`, and is not a settings file."""
    return name in _MODEL_FILES or is_tokenizer_file(name)
