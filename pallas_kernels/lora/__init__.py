"""What a LoRA adapter adds to a product with one row."""
