"""LoRA adapters for a `LanguageModel`: their values, PEFT's files, and their place in a decoder."""
