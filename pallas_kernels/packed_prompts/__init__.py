"""Causal attention over prompts that lie one after another in one row."""
