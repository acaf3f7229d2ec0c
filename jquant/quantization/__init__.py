"""Choosing codes and scales for one matrix, and the recipe for which matrices get what."""
