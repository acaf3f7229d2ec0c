"""Checkpoints written by transformers, llmcompressor, ModelOpt and bitsandbytes."""

import functools

import numpy as np
import pytest
from safetensors.numpy import load_file

import jquant
from tests.support import goldens, reference_model
from tests.support.checkpoints import assert_same_tensors, read_settings, read_tensors
from tests.support.reference_model import relative_error

# Compiling a model takes most of the time, so only these run in jquant's. The others run in
# NumPy's, on the weights that jquant read. `test_kernels.py` runs all in jquant's.
COMPILED = {"ct_fp8_tensor_static_kv_llama", "modelopt_nvfp4_llama", "bnb_nf4_double_llama"}


@functools.cache
def load(folder):
    return jquant.load(folder, cache=False)


@functools.cache
def model(folder):
    return jquant.LanguageModel.from_pretrained(load(folder), dtype="float32")


@pytest.mark.parametrize("folder", goldens.FLOAT_CASES)
def test_rows_match_the_tools(folder):
    expected = load_file(folder / "expected.safetensors")
    rows = {key.removeprefix("rows:"): expected[key] for key in expected if "rows:" in key}
    assert len(rows) in (2, 3)
    for path, want in rows.items():
        w = load(folder)[path if want.ndim == 3 else f"{path}.weight"]
        got = np.asarray(w.dequantize("float32"))
        np.testing.assert_allclose(got[..., : want.shape[-2], :], want, rtol=1e-6)


@pytest.mark.parametrize("folder", goldens.FLOAT_MODELS)
def test_logits_match_transformers(folder):
    ids, expected = goldens.expected(folder)
    if folder.name not in COMPILED:
        dense = {
            name: w.dequantize("float32") if isinstance(w, jquant.QuantizedArray) else w
            for name, w in load(folder).items()
        }
        logits = np.stack([reference_model.logits(load(folder).config, dense, row) for row in ids])
    else:
        logits = model(folder)(ids)
    assert relative_error(logits, expected) < 1e-5


def test_joined_weights_are_saved_with_their_own_scales(tmp_path):
    folder = goldens.FLOATS / "ct_fp8_tensor_static_kv_llama"
    assert len(model(folder).decoder.blocks[0].qkv_proj) == 1
    model(folder).save_pretrained(tmp_path, format="compressed-tensors")
    unused = ".input_scale", ".k_scale", ".v_scale"
    stored = {name: t for name, t in read_tensors(folder).items() if not name.endswith(unused)}
    assert_same_tensors(read_tensors(tmp_path), stored)
    assert read_settings(tmp_path)["kv_cache_scheme"] is None
