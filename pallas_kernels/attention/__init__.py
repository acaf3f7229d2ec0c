"""Attention for one new token a row, with its rope and its write to the cache."""
