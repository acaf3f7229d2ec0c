import json

import jax
import ml_dtypes
import numpy as np
import pytest

import jquant
from tests.support import goldens
from tests.support.checkpoints import (
    LAYER,
    NAME,
    NORM,
    assert_same_tensors,
    named,
    put,
    read_settings,
    read_tensors,
    weight,
    write,
)
from tests.support.float_checkpoints import DIALECTS, K, N
from tests.support.floats import FLOAT_ENCODINGS, random_floats

CT = "compressed-tensors"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def load(folder, dialect):
    return jquant.load(DIALECTS[dialect].write(folder / dialect), cache=False)


def assert_same_weights(got, want):
    for name, w in want.items():
        assert got[name].encoding == w.encoding
        np.testing.assert_array_equal(got[name].dequantize("float32"), w.dequantize("float32"))


@pytest.mark.parametrize("dialect", ["tensor", "channel", "group", "block", "nvfp4", "mxfp4"])
def test_compressed_tensors_come_back_bit_for_bit_through_the_jquant_format(tmp_path, dialect):
    jquant.save(load(tmp_path, f"ct {dialect}"), tmp_path / "native")
    assert read_settings(tmp_path / "native")["layout_version"] == 2
    jquant.save(jquant.load(tmp_path / "native"), tmp_path / "out", format=CT)
    stored = DIALECTS[f"ct {dialect}"]
    parts = {part: array for part, array in stored.parts.items() if part != "input_scale"}
    assert_same_tensors(read_tensors(tmp_path / "out"), named(LAYER, parts))
    got, want = (
        s["config_groups"]["group_0"] for s in (read_settings(tmp_path / "out"), stored.settings)
    )
    assert want["weights"].items() <= got["weights"].items()
    assert got["input_activations"] is None


@pytest.mark.parametrize(
    ("dialects", "strategy", "block"),
    [
        (["fp8 per tensor"], "tensor", None),
        (["fp8 per tensor", "modelopt channel"], "channel", None),
        (["ct group"], "group", None),
        (["fp8 short blocks"], "block", [1, 48]),
        (["modelopt w4a16"], "tensor_group", None),
    ],
)
def test_the_narrowest_strategy_that_holds_every_weight(tmp_path, dialects, strategy, block):
    tensors = {f"layer{i}.weight": load(tmp_path, name)[NAME] for i, name in enumerate(dialects)}
    jquant.save(tensors, tmp_path / "out", format=CT)
    (group,) = read_settings(tmp_path / "out")["config_groups"].values()
    assert (group["weights"]["strategy"], group["weights"].get("block_structure")) == (
        strategy,
        block,
    )
    assert_same_weights(jquant.load(tmp_path / "out", cache=False), tensors)


def test_mixed_encodings_and_a_tied_integer_embedding(tmp_path):
    dialects = {"a.weight": "ct nvfp4", "b.weight": "ct mxfp4", "c.weight": "ct channel"}
    dialects |= {"d.weight": "ct int8 channel", EMBEDDING: "ct int4 in bytes"}
    tensors = {name: load(tmp_path, dialect)[NAME] for name, dialect in dialects.items()}
    checkpoint = jquant.Checkpoint(tensors, {"tie_word_embeddings": True})
    for out in tmp_path / "first", tmp_path / "again":
        jquant.save(checkpoint, out, format=CT)
        assert read_settings(out)["format"] == "mixed-precision"
        checkpoint, stored = jquant.load(out, cache=False), read_tensors(out)
        assert_same_weights(checkpoint, tensors | {HEAD: tensors[EMBEDDING]})
        assert stored["d.weight_packed"].dtype == np.int32
        for name in EMBEDDING, HEAD:  # transformers opens no packed embedding.
            np.testing.assert_array_equal(
                stored[name], DIALECTS["ct int4 in bytes"].parts["weight"]
            )


@pytest.mark.parametrize(
    ("format", "dialect", "why"),
    [
        ("gptq", "ct channel", "got fp8 .compressed-tensors holds it"),
        ("awq", "ct nvfp4", "got nvfp4 .compressed-tensors holds it"),
        ("marlin", "ct mxfp4", "got mxfp4 .compressed-tensors holds it"),
        ("gptq_v2", "nf4", "got nf4. The jquant format"),
        (CT, "nf4", "got nf4. The jquant format"),
    ],
)
def test_a_format_without_the_encoding_names_one_that_has_it(tmp_path, format, dialect, why):
    with pytest.raises(ValueError, match=f"'{LAYER}' does not fit.*{why}"):
        jquant.save(load(tmp_path, dialect), tmp_path / "out", format=format)
    assert not (tmp_path / "out").exists()


def test_what_compressed_tensors_would_not_give_back_is_refused(tmp_path):
    w = random_floats(N, K, "nvfp4")
    w.global_scale = np.float32(0)
    codes = np.zeros((2, 2), ml_dtypes.float8_e4m3fn)
    for tensors, why in [
        ({NAME: w.pack()}, "global scale that has a reciprocal"),
        ({**load(tmp_path, "ct channel"), "a.weight": codes}, "'a.weight' could not be read back"),
    ]:
        with pytest.raises(ValueError, match=why):
            jquant.save(tensors, tmp_path / "out", format=CT)
    assert not (tmp_path / "out").exists()


def test_integers_alone_keep_layout_1(tmp_path):
    jquant.save({NAME: weight().pack()}, tmp_path)
    want = {"quant_method": "jquant", "format_version": 1, "layout_version": 1}
    assert read_settings(tmp_path) == want


def test_layout_2_stays_readable():
    """The folder has a weight in each encoding, under its name."""
    folder = goldens.FOLDER.parent / "layouts" / "2"
    checkpoint, expected = jquant.load(folder), np.load(folder / "expected.npz")
    assert [checkpoint[name].encoding for name in FLOAT_ENCODINGS] == list(FLOAT_ENCODINGS)
    for name, w in checkpoint.items():
        np.testing.assert_allclose(w.dequantize("float32"), expected[name], rtol=1e-6)


def test_no_save_leaves_or_carries_modelopts_settings(tmp_path):
    source = write(tmp_path / "in", named(LAYER, DIALECTS["modelopt w4a16"].parts))
    side = {"hf_quant_config.json": json.dumps({"quantization": {"quant_algo": "NVFP4"}}).encode()}
    checkpoint = jquant.load(put(source, side), cache=False)
    assert checkpoint.files == side
    for tensors, folder in (checkpoint, tmp_path / "out"), (NORM, source):
        jquant.save(tensors, folder)
        assert not (folder / "hf_quant_config.json").exists()
        saved = jax.tree.leaves(jquant.load(folder))
        assert all(map(np.array_equal, saved, jax.tree.leaves(tensors)))
