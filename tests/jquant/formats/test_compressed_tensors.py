import dataclasses
import re

import jax.numpy as jnp
import numpy as np
import pytest

import jquant
from tests.support.checkpoints import (
    LAYER,
    NAME,
    assert_exact,
    assert_same_tensors,
    ct_group,
    ct_settings,
    ct_tensors,
    read_settings,
    read_tensors,
    weight,
    write,
)

ZERO, G_IDX = f"{LAYER}.weight_zero_point", f"{LAYER}.weight_g_idx"


def round_trip(tmp_path, tensors, settings):
    loaded = jquant.load(write(tmp_path / "in", tensors, settings))
    jquant.save(loaded, tmp_path / "out", format="compressed-tensors")
    assert_same_tensors(read_tensors(tmp_path / "out"), tensors)
    return loaded


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("symmetric", [False, True])
def test_with_packed_zero_points_or_none(tmp_path, bits, symmetric):
    w = weight(bits=bits, symmetric=symmetric)
    settings = ct_settings(ct_group(bits=bits, symmetric=symmetric))
    assert_exact(round_trip(tmp_path, ct_tensors(w), settings)[NAME], w)


def test_sizes_that_do_not_fill_the_last_word(tmp_path):
    w = weight(13, 21, group_size=None)
    assert_exact(
        round_trip(tmp_path, ct_tensors(w), ct_settings(ct_group(group_size=None)))[NAME], w
    )


@pytest.mark.parametrize("actorder", ["group", "dynamic", True])
@pytest.mark.parametrize("shuffled", [True, False])
def test_act_order(tmp_path, actorder, shuffled):
    w = weight(shuffled=shuffled)
    tensors = ct_tensors(w) | {G_IDX: w.g_idx.astype(np.int32)}
    assert_exact(round_trip(tmp_path, tensors, ct_settings(ct_group(actorder=actorder)))[NAME], w)


def test_tiny_bfloat16_scales_never_pass_through_float16(tmp_path):
    w = weight()
    w = dataclasses.replace(w, scales=(w.scales.astype(np.float32) * 1e-7).astype(jnp.bfloat16))
    assert not w.scales.astype(np.float16).any()
    loaded = round_trip(tmp_path, ct_tensors(w), ct_settings())
    assert_exact(loaded[NAME], w)
    assert_exact(jquant.load(tmp_path / "in")[NAME], w)  # From the cache.
    with pytest.raises(ValueError, match="float16 scales"):
        jquant.save(loaded, tmp_path / "gptq", format="gptq")


def test_old_versions_with_ten_3_bit_fields_a_word(tmp_path):
    def tens(fields):
        fields = np.pad(fields.astype(np.int32), ((0, 0), (0, -fields.shape[1] % 10)))
        return (fields.reshape(len(fields), -1, 10) << np.arange(0, 30, 3)).sum(-1).astype(np.int32)

    w = weight(bits=3)
    tensors = ct_tensors(w) | {f"{LAYER}.weight_packed": tens(w.codes), ZERO: tens(w.zeros.T).T}
    assert_exact(jquant.load(write(tmp_path, tensors, ct_settings(ct_group(bits=3))))[NAME], w)


def test_old_versions_with_signed_zero_points_and_an_unset_order(tmp_path):
    w = weight()
    old = {ZERO: (w.zeros - 8).astype(np.int8), G_IDX: np.full(128, -1, np.int32)}
    write(tmp_path, ct_tensors(w) | old, config={"compression_config": ct_settings()})
    assert_exact(jquant.load(tmp_path)[NAME], w)


def test_a_path_beats_a_pattern_and_a_pattern_a_class(tmp_path):
    weights = {"mlp.a": weight(bits=2), "mlp.b": weight(bits=3), "q": weight(), "k": weight(seed=1)}
    weights["embed_tokens"] = weight(bits=8, symmetric=True)
    tensors = {"gate.weight": np.ones((8, 8), np.float16)}
    for path, w in weights.items():
        tensors |= ct_tensors(w, path)
    settings = ct_settings(
        ct_group("Linear"),
        ct_group("Embedding", bits=8, symmetric=True),
        ct_group("re:mlp", bits=8),
        ct_group("re:.*mlp", bits=3),
        ct_group("mlp.a", bits=2),
        ignore=["gate"],
    )
    for loaded in round_trip(tmp_path, tensors, settings), jquant.load(tmp_path / "out"):
        for path, w in weights.items():
            assert_exact(loaded[f"{path}.weight"], w)
    saved = read_settings(tmp_path / "out")
    assert saved["ignore"] == ["gate", "lm_head"]
    bits_by_target = {
        target: group["weights"]["num_bits"]
        for group in saved["config_groups"].values()
        for target in group["targets"]
    }
    assert bits_by_target == {"Linear": 4, "embed_tokens": 8, "mlp.a": 2, "mlp.b": 3}


def test_settings_fit_the_names_that_transformers_gives_a_wrapper(tmp_path):
    text, dense = "language_model.model.layers.0", np.ones((8, 8), np.float16)
    tensors = {f"{text}.{name}.weight": weight().pack() for name in "qk"}
    tensors["language_model.lm_head.weight"] = weight(bits=8).pack()
    for path in (
        f"{text}.gate",
        "vision_tower.vision_model.fc1",
        "embed_vision.embedding_projection",
    ):
        tensors[f"{path}.weight"] = dense
    jquant.save(tensors, tmp_path, format="compressed-tensors")
    saved = read_settings(tmp_path)

    def is_ignored(path):
        patterns = [name[3:] if name[:3] == "re:" else f"{name}$" for name in saved["ignore"]]
        return any(re.match(pattern, path) for pattern in patterns)

    text = "model.language_model.layers.0"
    for path in f"{text}.gate", "model.vision_tower.fc1", "model.embed_vision.embedding_projection":
        assert is_ignored(path), path
    assert not any(map(is_ignored, [f"{text}.q", "lm_head"]))
    assert "lm_head" in saved["config_groups"]["group_1"]["targets"]


def test_a_packed_embedding_is_saved_with_a_warning(tmp_path):
    with pytest.warns(jquant.CheckpointWarning, match="'embed_tokens'.*transformers cannot open"):
        jquant.save({"embed_tokens.weight": weight().pack()}, tmp_path, format="compressed-tensors")
    assert_exact(jquant.load(tmp_path)["embed_tokens.weight"], weight())


def test_a_promised_order_must_be_there(tmp_path):
    write(tmp_path, ct_tensors(weight()), ct_settings(ct_group(actorder="group")))
    with pytest.raises(ValueError, match=r"weight_g_idx.*missing.*actorder"):
        jquant.load(tmp_path)


@pytest.mark.parametrize("shape", [[64, 120], [63, 128], [2**40, 2**40], [64, -128]])
def test_a_wrong_weight_shape_is_refused(tmp_path, shape):
    tensors = ct_tensors(weight()) | {f"{LAYER}.weight_shape": np.array(shape)}
    with pytest.raises(ValueError, match=rf"weight_shape \[{shape[0]}, {shape[1]}\]"):
        jquant.load(write(tmp_path, tensors, ct_settings()))


def test_a_kv_cache_scheme_loads_and_is_saved_with_its_scales(tmp_path):
    scheme = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}
    scales = {f"model.layers.0.self_attn.{x}_scale": np.ones(1, np.float32) for x in "kv"}
    settings = ct_settings(kv_cache_scheme=scheme)
    loaded = round_trip(tmp_path, ct_tensors(weight()) | scales, settings)
    assert_exact(loaded[NAME], weight())
    assert read_settings(tmp_path / "out")["kv_cache_scheme"] == scheme
    without = jquant.Checkpoint({NAME: loaded[NAME]}, loaded.config)
    jquant.save(without, tmp_path / "out", format="compressed-tensors")
    assert read_settings(tmp_path / "out")["kv_cache_scheme"] is None
