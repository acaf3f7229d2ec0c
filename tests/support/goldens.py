"""Checkpoints written by the real tools, with transformers' logits."""

import pathlib

import numpy as np
import pytest
import safetensors

FOLDER = pathlib.Path(__file__).parents[1] / "data" / "checkpoints"
CASES = [pytest.param(folder, id=folder.name) for folder in sorted(FOLDER.iterdir())]
FLOATS = FOLDER.parent / "floats"
FLOAT_CASES = [pytest.param(folder, id=folder.name) for folder in sorted(FLOATS.iterdir())]
FLOAT_MODELS = [case for case in FLOAT_CASES if not case.id.endswith(("_moe", "_oss"))]


def expected(folder):
    """The ids and their logits."""
    with safetensors.safe_open(folder / "expected.safetensors", "numpy") as file:
        return file.get_tensor("input_ids"), file.get_tensor("logits")


def step_by_step(model, ids):
    """The logits for `ids`, decoded a token at a time."""
    cache, steps = model.init_cache(*ids.shape), []
    for t in range(ids.shape[1]):
        logits, cache = model.decode(ids[:, t : t + 1], cache)
        steps.append(logits)
    return np.concatenate(steps, axis=1)
