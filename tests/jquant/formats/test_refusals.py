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
    put,
    weight,
    write,
)
from tests.support.float_checkpoints import BNB, FP8, ct_floats, modelopt

AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32}
NATIVE = {"quant_method": "jquant", "format_version": 1, "layout_version": 1}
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
        ({"quant_method": "fbgemm_fp8"}, "fbgemm-fp8"),
        (FP8 | {"fmt": "e5m2"}, "e5m2"),
        (FP8 | {"scale_fmt": "ue4m3"}, "ue4m3"),
        (FP8 | {"expert_dtype": "fp4"}, "expert_dtype"),
        (FP8 | {"weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        (BNB | {"bnb_4bit_quant_type": "fp4"}, "fp4"),
        ({"load_in_8bit": True}, "load_in_8bit"),
        (modelopt("W4A16_AWQ"), "W4A16_AWQ"),
        (modelopt("NVFP4", group_size=32), "group_size of 32"),
        (modelopt("NVFP4", has_zero_point=True), "has_zero_point"),
        (modelopt("NVFP4", pre_quant_scale=True), "pre_quant_scale"),
        (modelopt("MIXED_PRECISION", quantized_layers={"a": {"quant_algo": "MXFP8"}}), "MXFP8"),
        (ct_floats("mxfp8-quantized", 8, "group", 32), "mxfp8"),
        (ct_floats("float-quantized", 4, "group", 32), "4-bit weights of type 'float'"),
        (ct_floats("float-quantized", 8, "channel", symmetric=False), "symmetric: false"),
        (ct_floats("float-quantized", 8, "group", 32, actorder="group"), "actorder"),
        (ct_floats("nvfp4-pack-quantized", 4, "tensor_group", 32), "group_size of 32"),
        (ct_settings(ct_group(block_structure=[2, 2])), "block_structure"),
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
        (ct_settings(ct_group() | {"output_activations": {"num_bits": 8}}), "activations"),
        (GPTQ | {"input_activations": {"num_bits": 8}}, "activations"),
        (ct_settings(ct_group(type="float")), "float"),
        (ct_settings(ct_group(strategy="block")), "block"),
        (ct_settings(ct_group(dynamic=True)), "dynamic"),
        (ct_settings(ct_group(sub_block_structure=[2, 2])), "sub_block_structure"),
        (ct_settings(attention_input_activations={"num_bits": 8}), "attention_input_activations"),
        (ct_settings(moe_sparsity_config={"method": "prune"}), "moe_sparsity_config"),
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (GPTQ | {"meta": {"Rotation": "random"}}, "Rotation"),
        (GPTQ | {"dynamic": {".*": {"pack_dtype": "int8"}}}, "pack_dtype"),
        (GPTQ | {"activation": {"mode": "w4afp8"}}, "activation"),
        (GPTQ | {"adapter": {"name": "lora", "rank": 8}}, "adapter"),
        (GPTQ | {"provider": "auto-round", "act_bits": 8}, "act_bits"),
        (GPTQ | {"bits": None, "wbits": 5}, "5 bits"),
        (AWQ | {"rotation": "random"}, "rotation"),
        (AWQ | {"backend": "llm-awq"}, "llm-awq"),
        (NATIVE | {"origin": GPTQ | {"rotation": "hadamard"}}, "rotation"),
        (AUTO_ROUND | {"packing_format": "auto_round:mlx"}, "mlx"),
        (AUTO_ROUND | {"data_type": "mx_int"}, "mx_int"),
        (AUTO_ROUND | {"super_bits": 6}, "super_bits"),
        (AUTO_ROUND | {"static_attention_dtype": "fp8"}, "static_attention_dtype"),
        (AUTO_ROUND | {"spinquant_config": {"r4": True}}, "spinquant_config"),
        (AUTO_ROUND | {"extra_config": {"a": {"rotation_config": {"n": 32}}}}, "rotation_config"),
        (AUTO_ROUND | {"extra_config": {"a": {"act_bits": 4}}}, "act_bits"),
        (AUTO_ROUND | {"extra_config": {"a": {"bits": 5}}}, "5 bits"),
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
        ("bits", True),
        ("sym", [False]),
        ("lm_head", "no"),
        ("act_bits", "low"),
        ("model_file_base_name", 7),
    ],
)
def test_a_malformed_setting_is_named(tmp_path, key, value):
    with pytest.raises(ValueError, match=rf"config\.json: The setting '{key}'"):
        jquant.load(write(tmp_path, gptq_tensors(weight()), GPTQ | {key: value}))


def test_a_malformed_act_order_is_named(tmp_path):
    write(tmp_path, ct_tensors(weight()), ct_settings(ct_group(actorder="yes")))
    with pytest.raises(ValueError, match="The setting 'actorder'"):
        jquant.load(tmp_path)


@pytest.mark.parametrize(
    "files",
    [
        {"quantize_config.json": GPTQ | {"rotation": "hadamard"}},
        {"config.json": {"quantization_config": GPTQ | {"rotation": "hadamard"}}},
        {"config.json": {"text_config": {"quantization_config": {"rotation": "hadamard"}}}},
        {"config.json": {"spinquant_config": {"r4": True}}},
    ],
)
def test_a_rotation_in_any_one_place(tmp_path, files):
    put(write(tmp_path, gptq_tensors(weight()), GPTQ), {"quantize_config.json": GPTQ} | files)
    with pytest.raises(ValueError, match=rf"/{next(iter(files))}: .* rotated"):
        jquant.load(tmp_path)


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
        ({NAME: jax.tree.map(lambda leaf: leaf[None], w)}, "gptq", "stack"),
        ({"lm_head.weight": w}, "awq", "head to be dense"),
        ({NAME: w, f"{LAYER}.qzeros": np.zeros(2)}, "gptq", "qzeros.*rename"),
        (NORM, "gptq", "No weight is quantized"),
    ]:
        with pytest.raises(ValueError, match=why):
            jquant.save(tensors, tmp_path, format=format)
    assert not list(tmp_path.iterdir())
