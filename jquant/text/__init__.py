"""The tokenizer, chat templates, streaming text and reading data sets."""
