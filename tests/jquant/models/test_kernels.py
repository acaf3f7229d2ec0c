"""The model on the Mosaic GPU kernels."""

import dataclasses
import functools
import json
import re

import jax
import numpy as np
import pytest

import jquant
import pallas_kernels
from jquant.generation import prefix_cache, steps
from jquant.layers import rope
from jquant.layers.linear import Compute, Linear
from jquant.layers.module import Block
from jquant.models import block, weights
from jquant.models.families import read_spec
from jquant.text.assets import Assets
from tests.jquant.models import test_smollm
from tests.support import goldens, reference_model, tiny
from tests.support.machine_code import lower_for_cuda
from tests.support.reference_model import relative_error
from tests.support.repeats import repeats

CONFIG = tiny.config(hidden_size=128, tie_word_embeddings=True, max_position_embeddings=8192)
QUANTIZED = {"bits": 4, "embedding_bits": 4}
# 8 times the unit roundoff. In 16 bits the jnp path is 2 to 4 of them from the goldens' logits.
TOLERANCE = {"float16": 2.0**-8, "bfloat16": 2.0**-5}


def kernel_names(f, *args):
    return " ".join(re.findall(r"\\00(\w+)_mosaic_gpu\\00", lower_for_cuda(f, *args)))


def on_the_cpu():
    """For the jnp path, which compiles sooner there."""
    return jax.default_device(jax.devices("cpu")[0])


@pytest.fixture(scope="module")
def sampler():
    one = np.ones(1, np.float32)
    return steps.Sampler(jquant.key([0]), one, one.astype(np.int32), one, one)


@pytest.fixture(scope="module")
def model():
    return tiny.model(CONFIG, **QUANTIZED, dtype="bfloat16")


@pytest.mark.kernel
@pytest.mark.parametrize("kernel", ["gemv", "sampl"])
def test_a_decode_step_holds(kernel, model, sampler):
    draw = steps.Draw(np.zeros((1, 1), np.int32), None, np.int32(1))
    arguments = model.init_cache(1, 256), draw, sampler
    assert kernel in kernel_names(steps.decode_step, model.decoder, *arguments)
    xla = model.with_implementation("xla").decoder
    assert "mosaic_gpu" not in lower_for_cuda(steps.decode_step, xla, *arguments)


@pytest.mark.kernel
def test_a_fused_block_is_four_products_and_attention():
    config = CONFIG | {"num_attention_heads": 2, "head_dim": 64, "intermediate_size": 256}
    model = tiny.model(config, **QUANTIZED, dtype="bfloat16", implementation="mosaic_gpu")
    x, layer = np.zeros((1, 1, 128), model.dtype), model.init_cache(1, 256).layers[0]
    at = rope.locate(np.zeros((1, 1), np.int32), None, model.config.blocks[0].mixer.rope)

    def run(own, *arrays):
        return block.block_program(False, False)(
            own, *arrays, model.config.blocks[0], Compute("mosaic_gpu")
        )

    arguments = model.decoder.blocks[0], x, layer, at
    names = kernel_names(run, *arguments).replace("stable", "").split()
    assert sorted(names) == ["decode_attention", *["dequant_gemv"] * 4]
    assert "stablehlo.rsqrt" not in lower_for_cuda(run, *arguments)


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("name", "layer", "head_dim", "given"),
    [
        ("gpt_oss_dense", 0, 64, "sinks"),
        ("qwen3_5_ct_4bit", 3, 256, "gate norms"),
        ("gemma3_ct_4bit", 0, 256, "norms"),
        ("gemma4_moe_ct_4bit", -1, 512, "norms"),
        ("gemma4_per_layer_dense", -1, 512, "norms"),
        ("phi3_ct_4bit", 0, 96, ""),
    ],
)
def test_a_familys_attention_is_one_call(name, layer, head_dim, given, monkeypatch):
    """The golden's layer, with the real model's head_dim."""
    from pallas_kernels.attention import kernel

    def stand_in(inputs, plan, options):
        calls.append(inputs)
        return inputs.qkv[:, : mixer.heads], inputs.keys, inputs.values

    calls = []
    monkeypatch.setattr(kernel, "decode_attention", stand_in)
    config = json.loads((goldens.family(name) / "config.json").read_text())
    mixer = read_spec(config).blocks[layer].mixer
    pairs = len(mixer.frequencies) * head_dim // mixer.head_dim // 16 * 16
    mixer = dataclasses.replace(mixer, head_dim=head_dim, rope=rope.Rope((1.0,) * pairs))
    arrays = {module.name: np.ones(module.shape, np.float16) for module in mixer.modules()}
    own = Block(**arrays, qkv_proj=tuple(Linear(arrays[name]) for name in mixer.readers))
    cache = dataclasses.replace(mixer, cache_of=None).cache_shapes(1, 37, np.float16)
    x, offset = np.ones((1, 1, mixer.hidden_size), np.float16), np.zeros((1, 1), np.int32)

    def attend(cache):
        at = rope.locate(offset, None, mixer.rope)
        return mixer.writer_input(own, x, cache, at, Compute("mosaic_gpu"))

    with pallas_kernels.interpret():
        jaxpr = str(jax.make_jaxpr(attend)(cache))
    [inputs] = calls
    found = [key for key in ("gate", "sinks", "norms") if jax.tree.leaves(getattr(inputs, key))]
    assert (found, inputs.cos.shape[1]) == (given.split(), pairs)
    assert "reduce_max" not in jaxpr and "logistic" not in jaxpr


@pytest.mark.kernel
def test_a_long_prefill_holds_the_gather(model):
    def prefill(decoder, ids):
        return steps.prefill(decoder, ids, ids >= 0)

    names = kernel_names(prefill, model.decoder, np.zeros((1, 4096), np.int32))
    assert "gather" in names
    assert "gemm" in names


@pytest.mark.gpu
@pytest.mark.parametrize("folder", goldens.CASES + goldens.FLOAT_MODELS)
def test_goldens(folder, dtype="bfloat16"):
    ids, expected = goldens.expected(folder)
    model = jquant.LanguageModel.from_pretrained(folder, dtype=dtype, cache=False)
    logits = model.with_implementation("mosaic_gpu")(ids)
    assert relative_error(logits, expected) < TOLERANCE[dtype]
    assert relative_error(logits, model.with_implementation("xla")(ids)) < TOLERANCE[dtype]


@pytest.mark.gpu
@pytest.mark.parametrize("folder", goldens.CASES + goldens.FLOAT_MODELS)
def test_goldens_step_by_step(folder, dtype="float16"):
    """One row and one token at a time: the kernels then do the most themselves."""
    ids, expected = goldens.expected(folder)
    options = {"dtype": dtype, "cache": False, "implementation": "mosaic_gpu"}
    model = jquant.LanguageModel.from_pretrained(folder, **options)
    assert relative_error(goldens.step_by_step(model, ids[:1]), expected[:1]) < TOLERANCE[dtype]


@pytest.mark.gpu
@pytest.mark.parametrize("name", goldens.FAMILIES)
def test_families_whole_and_step_by_step(name):
    ids, expected = goldens.expected(goldens.family(name))
    load = functools.partial(jquant.LanguageModel.from_pretrained, dtype="float16", cache=False)
    model = load(goldens.family(name), implementation="mosaic_gpu")
    # Float16 logits are off by more than roundoff alone where layers scale their errors up.
    with on_the_cpu():
        rounding = relative_error(load(goldens.family(name), implementation="xla")(ids), expected)
    assert rounding < TOLERANCE["bfloat16"]
    assert relative_error(model(ids), expected) < 2 * rounding
    assert relative_error(goldens.step_by_step(model, ids[:1]), expected[:1]) < 2 * rounding


def with_real_heads(name, changes, a_log=0):
    """Gives a function from a dtype to the family's model, with random weights."""
    config = json.loads((goldens.family(name) / "config.json").read_text())
    config = config.get("text_config", config) | {"hidden_size": 128, "head_dim": 256} | changes
    rng, table = np.random.default_rng(0), read_spec(config).tensors()

    def draw(shape):  # Small norms keep Gemma 4's unscaled scores small.
        return rng.normal(0, 0.3 if len(shape) == 1 else shape[-1] ** -0.5, shape).astype("f4")

    tensors = [(key, draw(module.shape)) for key, module in table.items()]
    tensors = [(key, x + a_log * key.endswith("A_log")) for key, x in tensors]

    def build(dtype):
        decoder = weights.build_decoder(read_spec(config), tensors, dtype, lambda _, x: x)
        return jquant.LanguageModel(decoder, Assets(config, {}))

    return build


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "changes", "kernel", "prompt"),
    [
        (
            "qwen3_5_ct_4bit",
            {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
            "delta_net",
            70,
        ),
        ("gemma4_per_layer_dense", {"global_head_dim": 512}, "add_normed", 1),
        (
            "gpt_oss_dense",
            {"head_dim": 64, "num_local_experts": 2, "num_experts_per_tok": 2},
            "dense",
            1,
        ),
    ],
)
def test_a_family_with_its_real_heads(name, changes, kernel, prompt):
    """The goldens' heads are too small for the kernels. They vouch for the jnp path in float32."""
    build, rng = with_real_heads(name, changes), np.random.default_rng(0)
    model = build("f2")
    ids, cache, parts = rng.integers(100, size=(1, prompt + 11)), model.init_cache(1, 320), []
    names = kernel_names(type(model).decode, model, ids[:, :1], cache)
    assert "decode_attention" in names and kernel in names
    for part in np.split(ids, range(prompt, prompt + 11), axis=1):
        logits, cache = model.decode(part, cache)
        parts.append(logits)
    with on_the_cpu():
        exact, narrow = (np.asarray(build(t).with_implementation("xla")(ids)) for t in ("f4", "f2"))
    found, rounding = np.concatenate(parts, axis=1), relative_error(narrow, exact)
    assert relative_error(found, exact) < 2 * rounding < TOLERANCE["bfloat16"]
    assert relative_error(found[:, prompt:], exact[:, prompt:]) < 2 * rounding


@pytest.mark.gpu
def test_a_delta_nets_next_turn_starts_from_the_state_that_was_kept():
    """With heads that forget slowly, so that a wrong state shows."""
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    build = with_real_heads("qwen3_5_ct_4bit", sizes | {"max_position_embeddings": 1024}, -5)
    model, first = build("f2"), np.random.default_rng(0).integers(100, size=600).tolist()
    model.generate(first, max_new_tokens=1)
    assert len(prefix_cache._entries[-1].ids) == 576
    turn = [*first[:590], 1, 2, 3]
    [found] = model.complete(turn, max_new_tokens=1, stop=[])
    with on_the_cpu():
        exact = np.asarray(build("f4").with_implementation("xla")(np.array([turn])))[0, -1]
    want = exact[found.ids[0]] - np.logaddexp.reduce(exact)
    assert abs(found.model_logprobs[0] - want) < TOLERANCE["float16"] * np.abs(exact).max()


@pytest.mark.gpu
@pytest.mark.parametrize("implementation", [None, "mosaic_gpu"])
@pytest.mark.parametrize("embedding_bits", [None, 4])
def test_a_request_gets_the_same_bits_in_any_batch(embedding_bits, implementation):
    model = test_smollm.load(bits=4, embedding_bits=embedding_bits, implementation=implementation)
    prompts = [tiny.token_ids(1 + 7 * i, seed=i).tolist() for i in range(20)]

    def run(rows):
        options = {"max_new_tokens": repeats(40, 2), "top_p": 0.9, "return_logprobs": True}
        batch = [prompts[i] for i in rows]
        results = model.generate(batch, seed=list(rows), **options, batch_invariant=True)
        return dict(zip(rows, zip(*results, strict=True), strict=True))

    rows = range(19, -1, -20 // repeats(20, 4))  # Four still have a prompt of each bucket.
    assert run(rows) == run(rows[::-1]) == {i: run([i])[i] for i in rows}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("longest", "changes"),
    [
        (70, {}),
        (1100, {"head_dim": 64}),  # cuDNN reads these prompts, and the kernel goes on from there.
        (1100, {"head_dim": 64, "model_type": "mistral", "sliding_window": 5}),
    ],
)
def test_generation_follows_the_float64_model(longest, changes):
    config = CONFIG | changes
    model = tiny.model(config, **QUANTIZED, dtype="float16", implementation="mosaic_gpu")
    prompts = [tiny.token_ids(n, seed=n).tolist() for n in (longest, 3)]
    options = {"max_new_tokens": 16, "stop": [], "top_k": [1, 5], "temperature": 9.0, "seed": 1}
    outputs = model.generate(prompts, **options)
    assert outputs == model.generate(prompts, **options)
    for prompt, ids, k in zip(prompts, outputs, options["top_k"], strict=True):
        logits = reference_model.logits(config, tiny.dense_weights(model), prompt + ids[:-1])[-16:]
        # Rounding may swap near ties at the cut, and nothing else.
        cut = np.sort(logits)[:, -k] - 4 * TOLERANCE["float16"] * logits.std()
        assert (logits[np.arange(16), ids] >= cut).all()


@pytest.mark.gpu
def test_smollm_names_paris_and_agrees_with_the_xla_path():
    model = test_smollm.load(**QUANTIZED, implementation="mosaic_gpu")
    assert "Paris" in model.generate("What is the capital of France?", max_new_tokens=64)
    ids = np.array([model.tokenizer.encode("The capital of France lies on the Seine. " * 8)])
    exact = test_smollm.load(**QUANTIZED, implementation="xla", dtype="float32")(ids)
    xla = model.with_implementation("xla")(ids)
    # Thirty layers of bfloat16 move the logits by a few percent, on any path.
    rounding = relative_error(xla, exact)
    assert rounding < 0.1
    assert relative_error(model(ids), exact) < 2 * rounding
    assert relative_error(model(ids), xla) < 2 * rounding


@pytest.mark.gpu
def test_fp8_activations_move_a_long_prompts_logits_a_little():
    options = {"encoding": "fp8", "dtype": "bfloat16", "implementation": "mosaic_gpu"}
    model, ids = tiny.model(CONFIG, activations="fp8", **options), tiny.token_ids(300)
    exact = reference_model.logits(CONFIG, tiny.dense_weights(model), ids.tolist())
    unrounded = relative_error(tiny.model(CONFIG, **options)(ids[None])[0], exact)
    assert unrounded < relative_error(model(ids[None])[0], exact) < 0.15
