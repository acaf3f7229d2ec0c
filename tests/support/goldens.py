"""Checkpoints written by the real tools, with transformers' logits."""

import functools
import pathlib

import numpy as np
import pytest
import safetensors

import jquant

FOLDER = pathlib.Path(__file__).parents[1] / "data" / "checkpoints"
CASES = [pytest.param(folder, id=folder.name) for folder in sorted(FOLDER.iterdir())]
FLOATS, ARCHITECTURES = FOLDER.parent / "floats", FOLDER.parent / "architectures"
FLOAT_CASES = [pytest.param(folder, id=folder.name) for folder in sorted(FLOATS.iterdir())]
FLOAT_MODELS = [case for case in FLOAT_CASES if not case.id.endswith(("_moe", "_oss"))]
FAMILIES = [folder.name for folder in sorted(ARCHITECTURES.iterdir())]
FAMILIES += ["fp8_block_qwen3_moe", "mxfp4_gpt_oss"]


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


def family(name):
    """The folder of a golden in `architectures` or `floats`."""
    return FLOATS / name if (FLOATS / name).exists() else ARCHITECTURES / name


@functools.cache
def model(name):
    """That golden in float32, loaded once, so that tests share its compiled programs."""
    return jquant.LanguageModel.from_pretrained(family(name), dtype="float32", cache=False)


@functools.cache
def dense_checkpoint(name):
    """That golden with its weights dequantized."""
    stored = jquant.load(family(name), cache=False)
    config = {key: value for key, value in stored.config.items() if key != "quantization_config"}
    dense = {
        name: w.dequantize("float32") if isinstance(w, jquant.QuantizedArray) else w
        for name, w in stored.items()
    }
    return jquant.Checkpoint(dense, config)
