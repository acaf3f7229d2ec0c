"""Reading FP8, FP4, NF4 and int8 in the dialects that the goldens do not show."""

import re

import ml_dtypes
import numpy as np
import pytest

import jquant
from jquant.checkpoint import Reader
from tests.support.checkpoints import LAYER, NAME, NORM, named, put, write
from tests.support.float_checkpoints import (
    BNB,
    DIALECTS,
    FP8,
    NF4,
    ONE,
    STATE,
    K,
    N,
    as_state,
    modelopt,
)

SIDE_FILE = "hf_quant_config.json"
ONE_OF_EACH = ["fp8 short blocks", "ct block", "ct int8 channel", "ct nvfp4", "ct mxfp4"]
ONE_OF_EACH += ["modelopt channel", "modelopt w4a16", "nf4 as bfloat16, nested"]


def assert_loads(folder, stored, **options):
    checkpoint = jquant.load(folder, **options)
    assert list(checkpoint) == [NAME]
    np.testing.assert_allclose(checkpoint[NAME].dequantize("float32"), stored.exact, rtol=1e-6)


def changed(dialect, part, value):
    array = DIALECTS[dialect].parts[part].copy()
    array.view(np.uint8 if array.itemsize == 1 else array.dtype).flat[0] = value
    return dialect, {part: array}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_dialect_loads_and_then_loads_from_the_cache(tmp_path, monkeypatch, dialect):
    assert_loads(DIALECTS[dialect].write(tmp_path), DIALECTS[dialect])
    monkeypatch.setattr(type(Reader(tmp_path).format), "decode", None)
    assert_loads(tmp_path, DIALECTS[dialect])


@pytest.mark.parametrize("dialect", ONE_OF_EACH)
def test_a_missing_or_misshapen_tensor_is_named(tmp_path, dialect):
    stored = DIALECTS[dialect]
    for part, array in stored.parts.items():
        wide, half = np.zeros(array.shape, np.int64), np.array_split(np.atleast_1d(array), 2)[1]
        for damaged in None, wide, np.stack([array, array])[None], half:
            stored.write(tmp_path, **{part: damaged})
            name = re.escape(f"{LAYER}.{part}").removesuffix("_inv")
            with pytest.raises(ValueError, match=rf"model\.safetensors.*{name}"):
                jquant.load(tmp_path)


@pytest.mark.parametrize(
    ("dialect", "changes", "message"),
    [
        (*changed("ct channel", "weight", 0x7F), "weight' .*NaN"),
        (*changed("ct channel", "weight_scale", np.inf), "weight_scale' .*infinity"),
        (*changed("fp8 e8m0", "weight_scale_inv", 255), "weight_scale_inv' .*NaN"),
        (*changed("ct nvfp4", "weight_scale", 0x81), "weight_scale' .*negative"),
        (*changed("ct mxfp4", "weight_scale", 255), "weight_scale' .*NaN"),
        (*changed("ct nvfp4", "weight_global_scale", 0), "weight_global_scale' is 0"),
        (*changed("ct int4 in bytes", "weight", 8), "weight' cannot be used"),
        ("ct channel", {"weight_zero_point": np.ones((N, 1), np.int8)}, "point' is not zero"),
        ("ct mxfp4", {"weight_global_scale": ONE}, "weight_global_scale' has no meaning"),
        ("ct nvfp4", {"weight_scale_2": ONE}, "weight_scale_2' comes from ModelOpt"),
        ("ct channel", {"weight": np.zeros((N, K), ml_dtypes.float8_e5m2)}, "weight' .*e5m2"),
        ("modelopt channel", {"weight": np.zeros((2, N, K), np.int8)}, "weight' .*stack of exp"),
        ("fp8 per tensor", {"weight_scale_inv": ONE}, "weight_scale_inv' has no meaning"),
        ("fp8 per tensor", {"experts": np.zeros((2, N, K), np.uint8)}, "experts' .*missing"),
        ("modelopt w4a16", {"pre_quant_scale": np.ones(K, np.float32)}, "pre_quant_scale' asks"),
        ("modelopt channel", {"weight_scale_2": ONE}, "weight_scale_2' has no meaning"),
        ("nf4", {"weight.quant_map": NF4[::-1]}, "quant_map' holds other levels"),
        ("nf4", {STATE.replace("nf4", "fp4"): as_state()}, "fp4' has no meaning"),
        ("nf4", {STATE: as_state(shape=[N, K], blocksize=0)}, "nf4' .*blocksize"),
        ("nf4", {STATE: as_state(shape=[K, K], blocksize=64)}, "weight' does not fit the shape"),
        ("nf4", {STATE: as_state(shape=[2, N, 64], blocksize=64)}, "weight' .*stack of experts"),
    ],
)
def test_a_tensor_that_cannot_be_applied_is_named(tmp_path, dialect, changes, message):
    with pytest.raises(ValueError, match=rf"model\.safetensors: tensor '{LAYER}\..*{message}"):
        jquant.load(DIALECTS[dialect].write(tmp_path, **changes))


@pytest.mark.parametrize(
    ("settings", "key", "value"),
    [
        (FP8, "weight_block_size", [128]),
        (FP8, "weight_block_size", [128, 0]),
        (FP8, "weight_block_size", 128),
        (FP8, "ignored_layers", [1]),
        (BNB, "load_in_8bit", "no"),
        (modelopt("FP8"), "quant_algo", 8),
        (modelopt("FP8"), "quantized_layers", ["a"]),
    ],
)
def test_a_malformed_setting_is_named(tmp_path, settings, key, value):
    with pytest.raises(ValueError, match=rf"config\.json: The setting '{key}'"):
        jquant.load(write(tmp_path, NORM, settings | {key: value}))


@pytest.mark.parametrize("embedded", [None, {"quant_method": "modelopt"}, modelopt("NVFP4")])
def test_modelopts_own_file_is_read_checked_and_in_the_caches_key(tmp_path, embedded):
    stored, entries = DIALECTS["modelopt w4a16"], set()
    write(tmp_path, named(LAYER, stored.parts), embedded)
    for unknown in 1, 2:
        put(tmp_path, {SIDE_FILE: {"quantization": {"quant_algo": "NVFP4", "new": unknown}}})
        assert_loads(tmp_path, stored)
        entries.add(jquant.cache_path(tmp_path))
    assert len(entries) == 2
    put(tmp_path, {SIDE_FILE: {"quantization": {"quant_algo": "NVFP4", "pre_quant_scale": True}}})
    with pytest.raises(ValueError, match=rf"{SIDE_FILE}: .*pre_quant_scale"):
        jquant.load(tmp_path)


def test_a_model_of_which_modelopt_quantized_only_the_cache_is_dense(tmp_path):
    settings = {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}
    assert Reader(put(write(tmp_path, NORM), {SIDE_FILE: settings})).format is None
