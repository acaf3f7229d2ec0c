"""Checkpoints written by AutoGPTQ, GPTQModel, AutoAWQ and compressed-tensors."""

import hashlib
import json

import jax.numpy as jnp
import numpy as np
import pytest

import jquant
from tests.support.checkpoints import assert_same_tensors, read_tensors
from tests.support.goldens import CASES


def digests(checkpoint):
    return {
        name.removesuffix(".weight"): hashlib.sha256(
            (np.asarray(w.dequantize(jnp.float32)) + 0.0).tobytes()
        ).hexdigest()[:16]
        for name, w in checkpoint.items()
        if isinstance(w, jquant.QuantizedArray)
    }


@pytest.mark.parametrize("folder", CASES)
def test_weights_are_exact_and_are_saved_bit_for_bit(folder, tmp_path):
    expected = json.loads((folder / "meta.json").read_text())["weight_sha256"]
    assert digests(jquant.load(folder)) == expected

    # The longest way round: the cache, then the jquant format, then the folder's own.
    jquant.save(jquant.load(folder), tmp_path / "native")
    format = folder.name.partition("_")[0].replace("ct", "compressed-tensors")
    jquant.save(jquant.load(tmp_path / "native"), tmp_path / "own", format=format)
    assert_same_tensors(read_tensors(tmp_path / "own"), read_tensors(folder))
    assert digests(jquant.load(tmp_path / "own")) == expected
