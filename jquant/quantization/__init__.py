"""Choosing codes and scales for one dense matrix."""
