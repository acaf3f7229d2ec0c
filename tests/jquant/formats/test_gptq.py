import re

import jax.numpy as jnp
import numpy as np
import pytest

import jquant
from tests.support.checkpoints import (
    GPTQ,
    LAYER,
    NAME,
    NORM,
    assert_exact,
    assert_same_tensors,
    gptq_tensors,
    read_settings,
    read_tensors,
    weight,
    write,
    write_gptq,
)
from tests.support.weights import bit_stream, random_activations, relative_error

BY_GPTQMODEL = {"meta": {"quantizer": ["gptqmodel:7.7.0"]}}


def with_zero_points_of_0(bits=4):
    w = weight(bits=bits)
    w.zeros[[0, 5, 6, 7, 63], 1] = 0
    return w


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize(("version", "name"), [(1, "gptq"), (2, "gptq_v2")])
def test_both_versions_read_and_write_the_same_matrix(tmp_path, bits, version, name):
    w = weight(bits=bits)
    tensors = gptq_tensors(w, version=version)
    source = write(tmp_path / "in", tensors, GPTQ | {"bits": bits, "checkpoint_format": name})
    assert_exact(jquant.load(source)[NAME], w)
    jquant.save({NAME: w.pack()}, tmp_path / "out", format=name)
    assert_same_tensors(read_tensors(tmp_path / "out"), tensors)
    assert read_settings(tmp_path / "out")["checkpoint_format"] == name


def test_format_wins_over_checkpoint_format(tmp_path):
    settings = GPTQ | {"format": "gptq_v2", "checkpoint_format": "gptq"}
    write(tmp_path, gptq_tensors(weight(), version=2), settings)
    assert_exact(jquant.load(tmp_path)[NAME], weight())


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_gptqmodels_zero_point_of_0_is_read_and_saved_again(tmp_path, bits):
    w = with_zero_points_of_0(bits)
    loaded = jquant.load(write_gptq(tmp_path / "in", w, bits=bits, **BY_GPTQMODEL))
    assert_exact(loaded[NAME], w)
    jquant.save(loaded, tmp_path / "out", format="gptq")
    assert_same_tensors(read_tensors(tmp_path / "out"), read_tensors(tmp_path / "in"))
    assert read_settings(tmp_path / "out")["meta"] == BY_GPTQMODEL["meta"]


def test_anothers_zero_point_of_0_warns_on_a_cache_hit_too(tmp_path):
    write_gptq(tmp_path, w := with_zero_points_of_0())
    for _ in range(2):
        with pytest.warns(jquant.CheckpointWarning, match="qzeros.*zero point of 0"):
            assert_exact(jquant.load(tmp_path)[NAME], w)


def test_a_zero_point_of_0_is_saved_as_version_2(tmp_path):
    w = with_zero_points_of_0()
    with pytest.warns(jquant.CheckpointWarning, match="saved as gptq_v2"):
        jquant.save({NAME: w.pack()}, tmp_path, format="gptq")
    assert_same_tensors(read_tensors(tmp_path), gptq_tensors(w, version=2))
    assert_exact(jquant.load(tmp_path)[NAME], w)


@pytest.mark.parametrize(
    ("symmetric", "writer"),
    [(False, "gptqmodel:5.8.0"), (True, "gptqmodel:6.0.3"), (True, "other")],
)
def test_old_gptqmodels_3_bits_are_read_and_saved_in_the_new_dialect(tmp_path, symmetric, writer):
    w = weight(bits=3, symmetric=symmetric)
    offsets = np.tile([0x24924924, 0x92492492, 0x49249249], 2)
    old = {f"{LAYER}.qzeros": (bit_stream(w.zeros.T, 3) - offsets).astype(np.int32)}
    settings = GPTQ | {"bits": 3, "meta": {"quantizer": [writer]}}
    loaded = jquant.load(write(tmp_path / "in", gptq_tensors(w) | old, settings))
    assert_exact(loaded[NAME], w)
    jquant.save(loaded, tmp_path / "out", format="gptq")
    assert_same_tensors(read_tensors(tmp_path / "out"), gptq_tensors(w))
    assert_exact(jquant.load(tmp_path / "out")[NAME], w)


def test_a_symmetric_file_of_the_other_version_warns(tmp_path):
    write(tmp_path, gptq_tensors(weight(symmetric=True), version=2), GPTQ | {"sym": True})
    with pytest.warns(jquant.CheckpointWarning, match="wrong checkpoint_format"):
        jquant.load(tmp_path)


@pytest.mark.parametrize("value", [4, -1])
def test_a_group_index_out_of_range_is_refused(tmp_path, value):
    w = weight()
    w.g_idx[7] = value
    with pytest.raises(ValueError, match=r"model.safetensors.*up_proj\.g_idx.*groups 0 to 3"):
        jquant.load(write_gptq(tmp_path, w))


def test_groups_so_uneven_that_they_would_fill_the_memory_are_refused(tmp_path):
    w = weight(8, 4096)
    w.g_idx[:] = 0
    with pytest.raises(ValueError, match=r"g_idx.*evenly among 128 groups; got 4096 of 4096"):
        jquant.load(write_gptq(tmp_path, w))


@pytest.mark.parametrize("desc_act", [False, True])
@pytest.mark.parametrize("shuffled", [False, True])
def test_g_idx_decides_whatever_desc_act_says(tmp_path, desc_act, shuffled):
    w = weight(shuffled=shuffled)
    loaded = jquant.load(write_gptq(tmp_path, w, desc_act=desc_act))
    assert_exact(loaded[NAME], w)
    jquant.save(loaded, tmp_path, format="gptq")
    assert read_settings(tmp_path)["desc_act"] == shuffled


def test_without_g_idx_groups_are_consecutive_and_desc_act_is_an_error(tmp_path):
    tensors = gptq_tensors(weight())
    del tensors[f"{LAYER}.g_idx"]
    assert_exact(jquant.load(write(tmp_path, tensors, GPTQ))[NAME], weight())
    with pytest.raises(ValueError, match=r"g_idx.*missing.*desc_act"):
        jquant.load(write(tmp_path, tensors, GPTQ | {"desc_act": True}))
    with pytest.raises(ValueError, match="group size 64"):
        jquant.load(write(tmp_path, tensors, GPTQ | {"group_size": 64}))


@pytest.mark.parametrize(
    ("k", "n", "size"), [(192, 72, 64), (192, 64, 128), (10944, 2048, 128), (576, 1536, 64)]
)
def test_awkward_shapes(tmp_path, k, n, size):
    w = weight(n, k, group_size=size)
    loaded = jquant.load(write_gptq(tmp_path, w, group_size=size), cache=False)[NAME]
    assert (loaded.shape, loaded.group_size) == ((n, k), size)
    assert_exact(loaded, w)
    x = random_activations(3, k)
    assert relative_error(jnp.asarray(x) @ loaded.T, x @ w.exact().T) < 1e-5


def test_each_layer_is_loaded_as_stored_and_saved_with_a_rule(tmp_path):
    weights = {"a": weight(), "b.2": weight(bits=2), "c": weight(group_size=None)}
    weights |= {"d": weight(seed=1), "lm_head": weight(bits=8)}
    tensors = {"e.weight": np.ones((8, 8), np.float16)}
    for path, w in weights.items():
        tensors |= gptq_tensors(w, path)
    dynamic = {"-:e": {}, r"+:b\.": {"bits": 2}, "c": {"group_size": -1}}  # None for the head.
    loaded = jquant.load(
        write(tmp_path / "in", tensors, GPTQ | {"dynamic": dynamic, "lm_head": True})
    )
    for path, w in weights.items():
        assert_exact(loaded[f"{path}.weight"], w)
        assert loaded[f"{path}.weight"].group_size == w.group_size
    jquant.save(loaded, tmp_path / "out", format="gptq")
    assert_same_tensors(read_tensors(tmp_path / "out"), tensors)
    saved = read_settings(tmp_path / "out")
    assert (saved["bits"], saved["group_size"], saved["lm_head"]) == (4, 32, True)
    assert saved["dynamic"] == {
        "-:e$": {},
        r"+:b\.2$": {"bits": 2, "group_size": 32},
        "+:c$": {"bits": 4, "group_size": -1},
        "+:lm_head$": {"bits": 8, "group_size": 32},
    }


def test_rules_match_the_names_that_vllm_joins(tmp_path):
    usual, wide = weight().pack(), weight(bits=8).pack()
    dense = np.ones((8, 8), np.float16)
    tensors = {f"{i}.attn.{n}_proj.weight": usual for i in (0, 10) for n in "qkvo"}
    tensors |= {f"1.attn.{n}_proj.weight": wide for n in "qkv"}
    tensors |= {f"1.mlp.{n}_proj.weight": dense for n in ("gate", "up")}
    jquant.save(tensors, tmp_path, format="gptq")
    rules = read_settings(tmp_path)["dynamic"]

    def bits(name):  # vLLM 0.36 takes the first pattern that matches the start of the name.
        key = next((key for key in rules if re.match(key[2:], name)), None)
        return 4 if key is None else 16 if key.startswith("-:") else rules[key]["bits"]

    names = "1.attn.qkv_proj", "1.attn.k_proj", "1.mlp.gate_up_proj", "10.attn.qkv_proj"
    assert [bits(name) for name in names] == [8, 8, 16, 4]


def test_a_quantized_embedding_is_saved_with_a_warning(tmp_path):
    with pytest.warns(jquant.CheckpointWarning, match="embed_tokens.*other tools"):
        jquant.save({"model.embed_tokens.weight": weight().pack()}, tmp_path, format="gptq")
    assert_exact(jquant.load(tmp_path)["model.embed_tokens.weight"], weight())


@pytest.mark.parametrize(
    "settings",
    [
        {"bits": 4},
        {"w_bit": 4, "q_group_size": 32},
        {"bits": "4", "group_size": 32.0, "desc_act": "False"},
        GPTQ | {"quant_method": "GPTQ", "format": "GPTQ", "is_marlin_format": False},
        GPTQ | {"dynamic": None, "meta": None, "something_new": [1, {"x": 2}]},
        GPTQ | {"sym": "false", "rotation": None, "activation": {}, "act_bits": 16},
        GPTQ | {"meta": {"backend": 3, "data_type": "text"}, "backend": "exllama_v2"},
    ],
)
def test_spellings_of_the_settings(tmp_path, settings):
    loaded = jquant.load(write(tmp_path, gptq_tensors(weight()), settings))
    assert_exact(loaded[NAME], weight())


def test_a_bias_is_loaded_as_it_is(tmp_path):
    tensors = gptq_tensors(weight()) | NORM | {f"{LAYER}.bias": np.zeros(64, np.float16)}
    loaded = jquant.load(write(tmp_path, tensors, GPTQ))
    assert set(loaded) == {NAME, f"{LAYER}.bias", *NORM}
    np.testing.assert_array_equal(loaded[f"{LAYER}.bias"], np.zeros(64))
