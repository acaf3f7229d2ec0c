"""Programs written against a release keep working, and what it stored keeps opening."""

import inspect
import json
import pkgutil

import jax
import numpy as np
import pytest
import safetensors.numpy

import jquant
from jquant import cli
from tests.support import goldens
from tests.support.weights import random_activations, relative_error

FOLDER = goldens.FOLDER.parent / "released" / "af965f5"
WEIGHTS = FOLDER / "weights"
MISTRAL = "gptq_mistral_4bit_g32_asym_actorder"
EXPECTED = safetensors.numpy.load_file(WEIGHTS / "expected.safetensors")


@pytest.fixture(scope="module")
def stored():
    arrays = safetensors.numpy.load_file(WEIGHTS / "stored.safetensors")
    return {
        name: jquant.QuantizedArray.from_stored(
            {part: arrays.get(f"{name}.{part}") for part in ("tiles", "order")}, description
        )
        for name, description in json.loads((WEIGHTS / "stored.json").read_text()).items()
    }


def restore(folder, like):
    """Only the shapes of `like` are used."""
    ocp = pytest.importorskip("orbax.checkpoint")
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(folder, jax.tree.map(ocp.utils.to_shape_dtype_struct, like))


def check_weights(weights):
    np.testing.assert_equal({n: np.array(w.dequantize("f4")) for n, w in weights.items()}, EXPECTED)


def check_logits(model, golden):
    ids, expected = goldens.expected(goldens.FOLDER / golden)
    assert relative_error(model(ids), expected) < 2e-3


def test_to_stored(stored):
    check_weights(stored)


def test_a_folder_of_weights():
    check_weights(jquant.load(WEIGHTS / "jquant", cache=False))


def test_weights_in_orbax(stored):
    check_weights(restore(WEIGHTS / "orbax", stored))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="it was exported for a CPU")
def test_an_exported_program(stored):
    program = jax.export.deserialize(bytearray((WEIGHTS / "exported.bin").read_bytes()))
    x, name = random_activations(1, 128), "bits3_act_order"
    assert relative_error(program.call(x, stored[name]), x @ np.float64(EXPECTED[name]).T) < 2e-6


def test_a_saved_model():
    check_logits(jquant.LanguageModel.from_pretrained(FOLDER / "mistral", dtype="f4"), MISTRAL)


@pytest.mark.parametrize(
    ("name", "golden"),
    [
        ("orbax_model", MISTRAL),
        ("orbax_llama", "ct_llama3_4bit_g128_bf16_tied"),
        ("orbax_qwen2", "awq_qwen2_g64"),
        ("orbax_qwen3", "ct_qwen3_4bit_g32_asym_actorder"),
    ],
)
def test_a_whole_model_in_orbax(name, golden):
    like = jquant.LanguageModel.from_pretrained(goldens.FOLDER / golden, dtype="f4", cache=False)
    check_logits(restore(FOLDER / name, like), golden)


@pytest.mark.parametrize("line", (FOLDER / "names.txt").read_text().splitlines())
def test_a_name_takes_the_arguments_that_it_took(line):
    """A line is as ``jquant:take(w, ids, *, dtype=)``, where "=" marks a default."""
    path, _, listed = line.removesuffix(")").partition("(")
    for framework in filter(path.__contains__, ("flax", "equinox")):
        pytest.importorskip(framework)
    found = pkgutil.resolve_name(path)
    if not listed:
        return
    signature, names = inspect.signature(found), listed.split(", ")
    positional = [name.rstrip("=") for name in names[: [*names, "*"].index("*")]]
    assert list(signature.parameters)[: len(positional)] == positional
    signature.bind_partial(*positional)
    signature.bind(**{name.strip("*="): None for name in names if name != "*"})
    signature.bind(**{name: None for name in names if name.isidentifier()})


@pytest.mark.parametrize("line", (FOLDER / "flags.txt").read_text().splitlines())
def test_a_command_takes_the_flags_that_it_took(line, capsys):
    command, *flags = line.split()
    with pytest.raises(SystemExit):
        cli.main([command, "--help"])
    assert set(flags) <= set(capsys.readouterr().out.replace(",", " ").split())


def test_a_converted_flax_model_whose_einsum_and_lora_layers_stayed_dense():
    nnx = pytest.importorskip("flax.nnx")
    rngs = nnx.Rngs(0)
    dense = nnx.Sequential(
        nnx.Linear(32, 8, rngs=rngs),
        nnx.Einsum("bi,io->bo", (8, 8), rngs=rngs),
        nnx.LoRALinear(8, 4, lora_rank=2, rngs=rngs),
    )
    model = jquant.nn.quantize_model(
        dense, where=lambda _, layer: not isinstance(layer, nnx.Einsum | nnx.LoRALinear)
    )
    nnx.update(model, restore(FOLDER / "flax" / "orbax", nnx.state(model)))
    stored = safetensors.numpy.load_file(FOLDER / "flax" / "expected.safetensors")
    assert relative_error(model(stored["x"]), stored["y"]) < 1e-5
