"""Stacks of experts in fused 3-D tensors."""

import re
from argparse import Namespace

import ml_dtypes
import numpy as np
import pytest

import jquant
from jquant.array import stack
from jquant.cli import convert, inspect
from jquant.formats import fused
from tests.support import goldens
from tests.support.checkpoints import (
    assert_same_tensors,
    ct_group,
    ct_settings,
    ct_tensors,
    read_settings,
    read_tensors,
    weight,
    write,
)
from tests.support.float_checkpoints import DIALECTS, FP8, K, N, Stored, fp8
from tests.support.floats import random_floats

NAME = "model.layers.0.mlp.experts.down_proj"
GPT_OSS = goldens.FLOATS / "mxfp4_gpt_oss"


def of_integers(settings, *, has_shape, **options):
    weights = [weight(seed=seed, **options) for seed in range(2)]
    each = [{name[1:]: t for name, t in ct_tensors(w, "").items()} for w in weights]
    parts = {part: np.stack([one[part] for one in each]) for part in each[0]}
    parts["weight_shape"] = np.array([2, N, K]) if has_shape else None
    return Stored(parts, np.stack([w.exact() for w in weights]), settings)


def of_floats(stored, scale):
    """Two experts. The second has its codes negated, and this scale doubled."""
    codes = "weight" if "weight" in stored.parts else "weight_packed"
    first, second = stored.parts, stored.parts | {scale: 2 * stored.parts[scale]}
    second[codes] = (first[codes].view("u1") ^ (0x80 if codes == "weight" else 0x88)).view(
        first[codes].dtype
    )
    parts = {part: np.stack([first[part], second[part]]) for part in first if "weight" in part}
    factor = -0.5 if scale == "weight_global_scale" else -2
    return Stored(parts, np.stack([stored.exact, factor * stored.exact]), stored.settings)


STACKS = {
    "ct symmetric": of_integers(
        ct_settings(ct_group(symmetric=True)), has_shape=False, symmetric=True
    ),
    "ct act-order": of_integers(
        ct_settings(ct_group(actorder="group")), has_shape=True, shuffled=True
    ),
    "ct channel": of_floats(DIALECTS["ct channel"], "weight_scale"),
    "ct nvfp4": of_floats(DIALECTS["ct nvfp4"], "weight_global_scale"),
    "fp8 blocks": of_floats(DIALECTS["fp8 short blocks"], "weight_scale_inv"),
    "fp8 per tensor": of_floats(DIALECTS["fp8 per tensor"], "weight_scale"),
    "fp8 gates and ups": of_floats(fp8(FP8, N // 2, part="weight_scale_inv"), "weight_scale_inv"),
}


def write_stack(folder, stored, name=NAME, **changes):
    parts = {part: t for part, t in (stored.parts | changes).items() if t is not None}
    tensors = {name + part.removeprefix("weight"): t for part, t in parts.items()}
    return write(folder, tensors, stored.settings)


def assert_loads(folder, exact, name=NAME):
    checkpoint = jquant.load(folder)
    assert list(checkpoint) == [name]
    np.testing.assert_allclose(checkpoint[name].dequantize("float32"), exact, rtol=1e-6)
    return checkpoint


@pytest.mark.parametrize("dialect", STACKS)
def test_a_stack_loads_and_is_saved_as_it_was(tmp_path, dialect):
    stored = STACKS[dialect]
    name = f"{NAME}.weight" if dialect == "ct act-order" else NAME
    checkpoint = assert_loads(write_stack(tmp_path / "in", stored, name), stored.exact, name)
    jquant.save(checkpoint, tmp_path / "native")
    assert read_settings(tmp_path / "native")["layout_version"] == 2
    jquant.save(jquant.load(tmp_path / "native"), tmp_path / "out", format="compressed-tensors")
    assert_loads(tmp_path / "out", stored.exact, name)
    if dialect.startswith("ct") and "nvfp4" not in dialect:
        assert_same_tensors(read_tensors(tmp_path / "out"), read_tensors(tmp_path / "in"))


def test_the_cache_holds_stacks_and_scales_for_activations_are_left_out(tmp_path, monkeypatch):
    stored = STACKS["fp8 blocks"]
    write_stack(tmp_path, stored, weight_activation_scale=np.ones(2, "f4"))
    assert_loads(tmp_path, stored.exact)
    monkeypatch.setattr(fused, "decode", None)
    assert_loads(tmp_path, stored.exact)


@pytest.mark.slow
def test_each_expert_keeps_its_exact_global_scale(tmp_path):
    codes, scales, _ = random_floats(N, K, "nvfp4").pack().to_codes()
    odd = np.float32(0.00023)  # It is no float32's reciprocal, and its neighbour is.
    factors = np.float32([1 / (1 / odd), odd])
    assert factors[0] != odd
    w = jquant.QuantizedArray.from_codes(
        np.stack([codes] * 2), np.stack([scales] * 2), encoding="nvfp4", global_scale=factors
    )
    jquant.save({NAME: w}, tmp_path, format="compressed-tensors")
    np.testing.assert_array_equal(jquant.load(tmp_path)[NAME].to_codes().global_scale, factors)


def test_experts_that_differ_get_a_scheme_that_holds_them_all(tmp_path):
    weights = [weight(symmetric=True), weight(seed=1, shuffled=True)]
    w = stack([one.pack() for one in weights])
    jquant.save({NAME: w}, tmp_path / "fused", format="compressed-tensors")
    assert_loads(tmp_path / "fused", np.stack([one.exact() for one in weights]))
    for folder, matrix in ("picked", w[0]), ("alone", weights[0].pack()):
        jquant.save({"a.weight": matrix}, tmp_path / folder, format="gptq")
    assert_same_tensors(read_tensors(tmp_path / "picked"), read_tensors(tmp_path / "alone"))
    assert read_settings(tmp_path / "picked") == read_settings(tmp_path / "alone")


@pytest.mark.parametrize(
    ("dialect", "changes", "message"),
    [
        ("ct symmetric", {"weight_scale": None}, "_scale' is missing"),
        ("ct symmetric", {"weight_packed": None}, "_scale' belongs to a stack .* missing"),
        (
            "ct symmetric",
            {"weight_scale": np.ones((3, N, 4), "f2")},
            "_scale' does not fit a stack",
        ),
        ("ct symmetric", {"weight_shape": np.array([2, N, 64])}, "_packed' does not fit 4 bits"),
        ("ct symmetric", {"weight": np.ones((2, N, K), "f2")}, "' has no meaning"),
        (
            "fp8 blocks",
            {"weight_scale_inv": None},
            "' is float8_e4m3fn, but its scales are missing",
        ),
        ("fp8 per tensor", {"weight_scale": np.float32([1, np.nan])}, "_scale' .* in matrix 1 of"),
        ("fp8 per tensor", {"weight": np.zeros((0, N, K), ml_dtypes.float8_e4m3fn)}, ".* of 0"),
    ],
)
def test_a_damaged_stack_is_named(tmp_path, dialect, changes, message):
    with pytest.raises(ValueError, match=rf"model\.safetensors: tensor '{NAME}{message}"):
        jquant.load(write_stack(tmp_path, STACKS[dialect], **changes))


def test_a_stack_that_a_format_cannot_hold_is_named(tmp_path):
    w, fp4 = stack([weight().pack()] * 2), stack([random_floats(N, K, "mxfp4").pack()] * 2)
    for format, tensors, why in [
        *((name, {NAME: w}, "a module for each matrix") for name in ("gptq", "awq", "marlin")),
        ("compressed-tensors", {NAME: w.mT}, "not transposed"),
        ("compressed-tensors", {NAME: stack([w])}, r"\[experts, out, in\]"),
        ("compressed-tensors", {NAME: w, f"{NAME}_zero_point": np.zeros(2)}, "rename"),
        ("mxfp4", {NAME: w}, "the encoding mxfp4; got int"),
        ("mxfp4", {NAME: fp4.mT}, "not transposed"),
        ("mxfp4", {NAME: fp4[0]}, "to be stacks"),
        ("mxfp4", {"a": fp4, f"{NAME}_blocks": np.zeros((2, 2, 2, 16), "u1")}, "rename"),
    ]:
        with pytest.raises(ValueError, match=f"{NAME}.*{why}"):
            jquant.save(tensors, tmp_path / "out", format=format)
    assert not list(tmp_path.iterdir())


def test_gpt_oss_is_inspected_and_converted(tmp_path, capsys):
    inspect.run(Namespace(model=GPT_OSS, revision=None))
    assert re.search(r"experts.gate_up_proj +\[4, 192, 128\] +mxfp4 +32", capsys.readouterr().out)
    source = GPT_OSS
    for format in "jquant", "compressed-tensors", "mxfp4":
        convert.run(Namespace(model=source, revision=None, out=tmp_path / format, format=format))
        assert ("fused" in capsys.readouterr().err) == (format == "compressed-tensors")
        source = tmp_path / format
    assert_same_tensors(read_tensors(source), read_tensors(GPT_OSS))
    assert read_settings(source)["quant_method"] == "mxfp4"


@pytest.mark.parametrize("symmetric", [False, True])
def test_convert_tells_of_experts_that_transformers_does_not_read(tmp_path, capsys, symmetric):
    jquant.save({"experts.0.w1.weight": weight(symmetric=symmetric).pack()}, tmp_path)
    convert.run(Namespace(model=tmp_path, revision=None, out=tmp_path, format="compressed-tensors"))
    assert ("these experts" in capsys.readouterr().err) != symmetric


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma4_moe_ct_4bit", "qwen3_5_moe_ct_4bit"])
def test_a_wrapper_keeps_every_tensor(tmp_path, name):
    """These have towers, tensors of rank 0, and a shard for multi-token prediction."""
    folder = goldens.FOLDER.parent / "architectures" / name
    convert.run(Namespace(model=folder, revision=None, out=tmp_path, format="compressed-tensors"))
    assert_same_tensors(read_tensors(tmp_path), read_tensors(folder))


def test_stacks_of_layout_2_stay_readable():
    folder = goldens.FOLDER.parent / "layouts" / "2_stacks"
    checkpoint, expected = jquant.load(folder), np.load(folder / "expected.npz")
    assert list(checkpoint) == ["int"]
    np.testing.assert_array_equal(checkpoint["int"].dequantize("float32"), expected["int"])
