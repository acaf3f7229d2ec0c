"""Files that AutoRound wrote. Each folder's meta.json says where its expected values come from."""

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import jquant
from tests.support.checkpoints import (
    DATA,
    LAYER,
    NAME,
    assert_exact,
    gptq_tensors,
    weight,
    write,
)


@pytest.mark.parametrize("packing", ["gptq", "awq", "plain"])
def test_each_packing_with_settings_for_single_layers(tmp_path, packing):
    folder = DATA / f"auto_round_{packing}"
    loaded = jquant.load(folder)
    jquant.save(loaded, tmp_path, format="gptq_v2")
    for checkpoint in loaded, jquant.load(tmp_path):
        for name, expected in load_file(folder / "expected.safetensors").items():
            np.testing.assert_array_equal(checkpoint[name].dequantize(jnp.float32), expected)


@pytest.mark.parametrize(
    "extra",
    [
        {"mlp": {"bits": 2}, LAYER: {"bits": 8}},
        {"*(": {"bits": 2}, "up_proj": {"bits": 8}, "mlp": {"bits": 2}},
        {LAYER: {"bits": 8, "act_bits": 16, "act_data_type": "float", "super_bits": None}},
    ],
)
def test_a_path_beats_a_pattern_and_the_first_pattern_the_others(tmp_path, extra):
    tensors = gptq_tensors(w := weight(bits=8))
    del tensors[f"{LAYER}.g_idx"]
    extra = extra | {"lm_head": {"bits": 16, "data_type": "float"}}
    settings = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "extra_config": extra}
    assert_exact(jquant.load(write(tmp_path, tensors, settings))[NAME], w)
