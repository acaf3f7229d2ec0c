"""Exact temperature, top-k, top-p and min-p sampling. Start reading at `reference`."""
