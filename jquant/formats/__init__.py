"""Stored formats: their settings and tensors, to and from codes, scales, zero points and groups."""
