"""Files that cannot be read, and weights that a format cannot hold."""

import dataclasses

import jax
import numpy as np
import pytest

import jquant
from tests.support.checkpoints import (
    AWQ,
    GPTQ,
    LAYER,
    MARLIN,
    NAME,
    NORM,
    awq_tensors,
    ct_group,
    ct_settings,
    ct_tensors,
    gptq_tensors,
    marlin_tensors,
    weight,
    write,
)

MARLIN_WEIGHT = weight(256, 256, group_size=128, symmetric=True)
CHECKPOINTS = {
    "gptq": (gptq_tensors(weight(shuffled=True)), GPTQ | {"desc_act": True}),
    "awq": (awq_tensors(weight()), AWQ),
    "marlin": (marlin_tensors(MARLIN_WEIGHT), MARLIN),
    "ct": (ct_tensors(weight(shuffled=True)), ct_settings(ct_group(actorder="group"))),
}
DAMAGES = {
    "short first axis": lambda array: array[:-1],
    "short last axis": lambda array: array[..., : array.shape[-1] // 2],
    "extra axis": lambda array: array[None],
    "empty": lambda array: array[:0],
    "wrong dtype": lambda array: array.astype(np.float32 if array.dtype.kind == "i" else np.int32),
}
EVERY_TENSOR = [(format, name) for format, (tensors, _) in CHECKPOINTS.items() for name in tensors]


@pytest.mark.parametrize(("format", "name"), EVERY_TENSOR)
def test_a_missing_tensor_is_named(tmp_path, format, name):
    tensors, settings = CHECKPOINTS[format]
    write(tmp_path, {key: array for key, array in tensors.items() if key != name}, settings)
    with pytest.raises(ValueError, match=rf"model\.safetensors: tensor '{name}' is missing"):
        jquant.load(tmp_path)


@pytest.mark.parametrize(("format", "name"), EVERY_TENSOR)
def test_a_misshapen_tensor_is_named(tmp_path, format, name):
    tensors, settings = CHECKPOINTS[format]
    for damage in DAMAGES.values():
        write(tmp_path, tensors | {name: damage(tensors[name])}, settings)
        with pytest.raises(ValueError, match=rf"model\.safetensors.*{name}"):
            jquant.load(tmp_path)


@pytest.mark.parametrize(
    ("settings", "found"),
    [
        ({"quant_method": "exl2", "bits": 4.25}, "exl2"),
        ({"quant_method": "fp8"}, "fp8"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        (GPTQ | {"checkpoint_format": "bitblas"}, "bitblas"),
        (GPTQ | {"format": "gptq_p", "bits": 5}, "gptq_p"),
        (GPTQ | {"format": "marlin_24"}, "marlin_24"),
        (GPTQ | {"bits": 5}, "5 bits"),
        (GPTQ | {"dynamic": {".*": {"bits": 6}}}, "6 bits"),
        (GPTQ | {"pack_dtype": "int16"}, "int16"),
        (MARLIN | {"bits": 8}, "8 bits"),
        (AWQ | {"version": "GEMV"}, "gemv"),
        (AWQ | {"version": "marlin"}, "marlin"),
        ({"w_bit": 4, "version": "gemv_fast"}, "gemv_fast"),
        (ct_settings(format="float-quantized"), "float-quantized"),
        (ct_settings(ct_group() | {"format": "nvfp4-pack-quantized"}), "nvfp4"),
        (ct_settings(ct_group() | {"input_activations": {"num_bits": 8}}), "activations"),
        (ct_settings(ct_group(type="float")), "float"),
        (ct_settings(ct_group(strategy="block")), "block"),
        (ct_settings(kv_cache_scheme={"num_bits": 8}), "kv_cache_scheme"),
        (ct_settings(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24"),
        (ct_settings(transform_config={"config_groups": {"u": {}}}), "transform_config"),
    ],
)
def test_an_unknown_layout_is_refused_by_name(tmp_path, settings, found):
    with pytest.raises(ValueError, match=rf"config\.json: .*{found}.* not supported.*gptq_v2"):
        jquant.load(write(tmp_path, NORM, settings))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("bits", 4.5),
        ("bits", [4]),
        ("bits", 10**30),
        ("group_size", 0),
        ("group_size", -2),
        ("group_size", 2**40),
        ("desc_act", "maybe"),
        ("dynamic", [1]),
        ("quant_method", 7),
    ],
)
def test_a_malformed_setting_is_named(tmp_path, key, value):
    with pytest.raises(ValueError, match=rf"config\.json: The setting '{key}'"):
        jquant.load(write(tmp_path, gptq_tensors(weight()), GPTQ | {key: value}))


def test_a_malformed_pattern_is_named(tmp_path):
    write(tmp_path, gptq_tensors(weight()), GPTQ | {"dynamic": {"mlp(": {"bits": 8}}})
    with pytest.raises(ValueError, match=r"'mlp\(' is not a regular expression"):
        jquant.load(tmp_path)


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        (CHECKPOINTS["gptq"][0], None, "GPTQ or AWQ, but there are no settings"),
        (CHECKPOINTS["marlin"][0], GPTQ, "Marlin, but the settings say gptq"),
        (CHECKPOINTS["ct"][0], AWQ, "compressed-tensors, but the settings say awq"),
        (CHECKPOINTS["awq"][0], GPTQ, "does not fit GPTQ"),
        ({"a.q_weight": np.zeros((2, 2), np.int32)}, None, "exl2"),
        (gptq_tensors(weight()) | {NAME: np.zeros(2)}, GPTQ, "both present"),
    ],
)
def test_tensors_that_contradict_the_settings(tmp_path, tensors, settings, message):
    with pytest.raises(ValueError, match=message):
        jquant.load(write(tmp_path, tensors, settings))


def uneven():
    w = weight()
    w.g_idx[0] = 1
    return w


def too_high():
    return dataclasses.replace(weight(), zeros=np.full((64, 4), 16))


@pytest.mark.parametrize(
    ("format", "weights", "why"),
    [
        ("gptq", [weight(13, 21, group_size=None)], "multiples of 8"),
        ("gptq", [too_high()], "zero points up to 15; got 16"),
        ("awq", [too_high()], "zero points up to 15; got 16"),
        ("awq", [weight(bits=8)], "4 bits; got 8"),
        ("awq", [weight(shuffled=True)], "act-order"),
        ("awq", [weight(64, 192, group_size=128)], "128 to divide"),
        ("awq", [weight(), weight(group_size=None)], "one group size"),
        ("marlin", [weight()], "symmetric"),
        ("marlin", [weight(bits=8, symmetric=True)], "4 bits; got 8"),
        ("marlin", [weight(symmetric=True)], "group size of 128.*got 32"),
        ("marlin", [weight(symmetric=True, shuffled=True)], "act-order"),
        ("marlin", [weight(symmetric=True, group_size=None)], "multiple of 256"),
        ("compressed-tensors", [too_high()], "zero points up to 15; got 16"),
        ("compressed-tensors", [weight(64, 192, group_size=128)], "128 to divide"),
        ("compressed-tensors", [uneven()], "same number of inputs"),
    ],
)
def test_a_save_says_why_weights_do_not_fit(tmp_path, format, weights, why):
    tensors = {f"layer{i}.weight": w.pack() for i, w in enumerate(weights)}
    with pytest.raises(ValueError, match=rf"'layer\d'.*does not fit the {format} format.*{why}"):
        jquant.save(tensors, tmp_path / "out", format=format)
    assert not list(tmp_path.iterdir())


def test_names_and_orientations_that_do_not_fit(tmp_path):
    w = weight().pack()
    for tensors, format, why in [
        ({"kernel": w}, "gptq", "end in '.weight'"),
        ({NAME: w.T}, "gptq", "not transposed"),
        ({NAME: jax.tree.map(lambda leaf: leaf[None], w)}, "jquant", "stack"),
        ({"lm_head.weight": w}, "awq", "head to be dense"),
        ({NAME: w, f"{LAYER}.qzeros": np.zeros(2)}, "gptq", "qzeros.*rename"),
        (NORM, "gptq", "No weight is quantized"),
    ]:
        with pytest.raises(ValueError, match=why):
            jquant.save(tensors, tmp_path, format=format)
    assert not list(tmp_path.iterdir())
