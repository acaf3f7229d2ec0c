"""Language models: the decoder, its cache, generation and text."""
