"""The many ways in which tools name and arrange the same tensors."""

import re
import shutil

import jax
import numpy as np
import pytest

import jquant
from jquant.cli import main
from tests.support import goldens
from tests.support.reference_model import relative_error

EXPERTS = "model.layers.1.mlp.experts"


def load(tensors, config, **options):
    checkpoint = jquant.Checkpoint(tensors, config)
    return jquant.LanguageModel.from_pretrained(checkpoint, dtype="float32", **options)


def stored(name):
    return jquant.load(goldens.family(name), cache=False)


def assert_same_weights(a, b):
    jax.tree.map(np.testing.assert_array_equal, *(jax.tree.leaves(m) for m in (a, b)))


@pytest.mark.parametrize(
    ("name", "renames"),
    [
        ("mixtral_ct_4bit", {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}),
        ("mixtral_ct_4bit", {"block_sparse_moe": "mlp", "w1": "gate_proj", "w3": "up_proj"}),
        ("gemma3_ct_4bit", {"language_model.model": "model.language_model"}),
        ("granitemoe_dense", {"input_linear.weight": "experts.gate_up_proj", "r.layer.": "r."}),
        ("qwen3_5_ct_4bit", {"model.language_model": "model"}),
    ],
)
def test_other_tools_names_give_the_same_model(name, renames):
    pattern, checkpoint = "|".join(map(re.escape, renames)), stored(name)
    renamed = {re.sub(pattern, lambda m: renames[m[0]], n): w for n, w in checkpoint.items()}
    assert renamed.keys() != checkpoint.keys()
    assert_same_weights(load(renamed, checkpoint.config), goldens.model(name))


def test_a_text_only_checkpoint_keeps_llamas_names():
    checkpoint = stored("gemma3_ct_4bit")
    text = {n.removeprefix("language_model."): w for n, w in checkpoint.items() if "language" in n}
    model = load(text, checkpoint.config["text_config"])
    assert model.to_checkpoint().keys() == text.keys()
    assert_same_weights(model, goldens.model("gemma3_ct_4bit"))


def test_stacked_experts_are_those_that_were_stored_one_by_one():
    checkpoint = goldens.dense_checkpoint("qwen3_5_moe_ct_4bit")
    model, path = load(checkpoint, checkpoint.config), "model.language_model.layers.0.mlp.experts"
    saved = model.to_checkpoint()
    gate, up = (checkpoint[f"{path}.3.{name}_proj.weight"] for name in ("gate", "up"))
    np.testing.assert_array_equal(saved[f"{path}.gate_up_proj"][3], np.concatenate([gate, up]))
    assert_same_weights(load(saved, saved.config), model)


@pytest.mark.slow
def test_each_expert_keeps_its_own_act_order(tmp_path):
    checkpoint, rng = stored("qwen3_moe_gptq_4bit"), np.random.default_rng(0)
    tensors = dict(checkpoint)
    for name in filter(lambda name: EXPERTS in name, checkpoint):
        codes, scales, zeros, _ = checkpoint[name].to_codes()
        size = checkpoint[name].group_size
        g_idx = rng.permutation(np.arange(codes.shape[1]) // size)
        tensors[name] = jquant.QuantizedArray.from_codes(
            codes, scales, zeros, bits=4, group_size=size, g_idx=g_idx
        )
    load(tensors, checkpoint.config).save_pretrained(tmp_path, format="gptq")
    model = jquant.LanguageModel.from_pretrained(tmp_path, dtype="float32", cache=False)
    dense = {n: w.dequantize("float32") if hasattr(w, "bits") else w for n, w in tensors.items()}
    ids = np.arange(8)[None]
    assert relative_error(model(ids), load(dense, checkpoint.config)(ids)) < 1e-5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"4.up_proj": None}, rf"lacks {EXPERTS}.4.up_proj.weight"),
        ({"6.up_proj": np.ones((64, 128), np.float32)}, rf"holds {EXPERTS}.6.up_proj.weight"),
        ({"2.up_proj": np.ones((63, 128), np.float32)}, rf"{EXPERTS}.2.up_proj.weight has shape"),
        ({"2.up_proj": np.ones((64, 128), np.float32)}, "some are dense and others quantized"),
    ],
)
def test_a_faulty_expert_is_named(change, message):
    checkpoint = stored("qwen3_moe_ct_4bit")
    tensors = dict(checkpoint) | {f"{EXPERTS}.{name}.weight": w for name, w in change.items()}
    with pytest.raises(ValueError, match=message):
        load({name: w for name, w in tensors.items() if w is not None}, checkpoint.config)


@pytest.mark.slow
def test_quantize_carries_the_towers_over_and_no_save_drops_them(tmp_path):
    folder, out = goldens.family("gemma4_per_layer_dense"), tmp_path / "out"
    assert main(["quantize", str(folder), str(out), "--format", "compressed-tensors"]) == 0
    before, after = stored(folder.name), jquant.load(out, cache=False)
    assert before.keys() == after.keys()
    tower = "model.embed_vision.embedding_projection.weight"
    np.testing.assert_array_equal(after[tower], before[tower])
    shutil.copytree(folder, tmp_path / "own")
    with pytest.raises(ValueError, match="would be lost"):
        goldens.model(folder.name).save_pretrained(tmp_path / "own")
