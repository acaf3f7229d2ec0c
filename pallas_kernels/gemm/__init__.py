"""Products of 16-bit activations with packed weights."""
