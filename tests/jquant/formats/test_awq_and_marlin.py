import numpy as np
import pytest

import jquant
from tests.support.checkpoints import (
    AWQ,
    MARLIN,
    NAME,
    assert_exact,
    assert_same_tensors,
    awq_tensors,
    marlin_tensors,
    read_settings,
    read_tensors,
    weight,
    write,
)


@pytest.mark.parametrize(
    "settings",
    [
        AWQ,
        AWQ | {"version": "GEMM"},
        {"quant_method": "awq", "group_size": 32, "format": "gemm"},
        {"w_bit": 4, "q_group_size": 32, "version": "GEMM"},
        {"w_bit": 4, "q_group_size": 32, "zero_point": True},
    ],
)
def test_awq_is_read(tmp_path, settings):
    w = weight()
    w.zeros[3] = 0
    activation = {"mlp.act.scales": np.ones(8, np.float16)}
    loaded = jquant.load(write(tmp_path, awq_tensors(w) | activation, settings))
    assert_exact(loaded[NAME], w)
    assert set(loaded) == {NAME, *activation}


@pytest.mark.parametrize("size", [32, None])
def test_awq_is_written(tmp_path, size):
    w = weight(group_size=size)
    dense = {f"{path}.weight": np.ones((8, 8), np.float16) for path in ("gate", "lm_head", "wte")}
    jquant.save({NAME: w.pack()} | dense, tmp_path, format="awq")
    assert_same_tensors(read_tensors(tmp_path), awq_tensors(w) | dense)
    expected = AWQ | {"group_size": size or -1, "modules_to_not_convert": ["gate"]}
    assert read_settings(tmp_path) == expected
    assert_exact(jquant.load(tmp_path)[NAME], w)


@pytest.mark.parametrize(("k", "size"), [(256, 128), (256, None), (128, 128)])
def test_marlin_is_read_and_written(tmp_path, k, size):
    w = weight(256, k, group_size=size, symmetric=True)
    source = write(tmp_path / "in", marlin_tensors(w), MARLIN | {"group_size": size or -1})
    loaded = jquant.load(source)
    assert_exact(loaded[NAME], w)
    jquant.save(loaded, tmp_path / "out", format="marlin")
    assert_same_tensors(read_tensors(tmp_path / "out"), marlin_tensors(w))
    saved = read_settings(tmp_path / "out")
    assert (saved["is_marlin_format"], saved["group_size"]) == (True, size or -1)


@pytest.mark.parametrize("key", ["checkpoint_format", "format", "quant_method"])
def test_spellings_of_marlin(tmp_path, key):
    w = weight(256, 256, group_size=128, symmetric=True)
    write(tmp_path, marlin_tensors(w), {"group_size": 128, key: "marlin"})
    assert_exact(jquant.load(tmp_path)[NAME], w)


def test_awq_follows_gptqmodels_dynamic_rules(tmp_path):
    w = weight(group_size=None)
    settings = AWQ | {"dynamic": {".*up_proj": {"group_size": -1}}}
    assert_exact(jquant.load(write(tmp_path, awq_tensors(w), settings))[NAME], w)
