"""Checkpoints written by the real tools, with transformers' logits. They are kept outside."""

import pathlib

import pytest
import safetensors

FOLDER = pathlib.Path(__file__).parents[3] / "shared" / "checkpoints"
CASES = [pytest.param(p.parent, id=p.parent.name) for p in sorted(FOLDER.glob("*/meta.json"))] or [
    pytest.param(None, marks=pytest.mark.skip(reason="../shared/checkpoints is absent"))
]


def expected(folder):
    """The ids and their logits."""
    with safetensors.safe_open(folder / "expected.safetensors", "numpy") as file:
        return file.get_tensor("input_ids"), file.get_tensor("logits")
