"""Embedding lookups in bit-packed tables."""
