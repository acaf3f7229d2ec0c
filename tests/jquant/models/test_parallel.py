"""Checkpoints and the decoder over a mesh."""

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import NamedSharding

import jquant
from jquant.checkpoint import placement
from tests.support import reference_model, tiny
from tests.support.isolation import fresh_cache  # noqa: F401
from tests.support.machine_code import lower_for_cuda
from tests.support.meshes import (
    EXPLICIT,
    both_meshes,
    eight_devices,
    make_mesh,
    run_moving_only,
    traffic,
)
from tests.support.weights import TOLERANCE, random_activations, random_weight, relative_error

pytestmark = eight_devices

TIME = 37  # No weight has an axis of this length.
IDS = tiny.token_ids(2, TIME)
CONFIG = tiny.config("qwen2", vocab_size=260, num_key_value_heads=4, tie_word_embeddings=True)
ROUNDED = {"bits": 4, "embedding_bits": 4, "group_size": 16}
UP, DOWN = (f"model.layers.0.mlp.{name}_proj.weight" for name in ("up", "down"))


@pytest.fixture(scope="module")
def whole():
    return tiny.model(CONFIG, **ROUNDED)


@pytest.fixture(scope="module")
def gptq_folder(tmp_path_factory):
    tensors = {name: jquant.quantize(random_activations(128, 256)) for name in (UP, DOWN)}
    tensors |= {
        "table": np.ones((8, 6), "f2"),
        "odd": np.ones((7, 8), "f2"),
        "gain": np.ones(8, "f2"),
    }
    jquant.save(
        jquant.Checkpoint(tensors), folder := tmp_path_factory.mktemp("gptq"), format="gptq"
    )
    return folder


def specs(checkpoint):
    return {name: tensor.sharding.spec for name, tensor in checkpoint.items()}


def check_logits(model, config, weights):
    got = run_moving_only(TIME, lambda model, ids: model(ids), model, IDS)
    want = [reference_model.logits(config, weights, row) for row in IDS]
    assert relative_error(got, want) < TOLERANCE["float32"]


@both_meshes
def test_logits_agree_and_no_weight_moves(whole, kind):
    model = tiny.model(CONFIG, mesh=make_mesh(kind), **ROUNDED)
    found = specs(model.to_checkpoint())
    assert (found[UP], found[DOWN]) == (P("model", None), P(None, "model"))
    check_logits(model, CONFIG, tiny.dense_weights(whole))


@pytest.mark.slow
@both_meshes
def test_an_accelerators_loop_of_steps_runs_on_a_mesh(whole, kind, monkeypatch):
    prompts, options = IDS[:, :5].tolist(), {"max_new_tokens": 6, "stop": []}
    model, want = (
        tiny.model(CONFIG, mesh=make_mesh(kind), **ROUNDED),
        whole.generate(prompts, **options),
    )
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert model.generate(prompts, **options) == want


@both_meshes
def test_a_dense_model_whose_sizes_do_not_all_divide(kind):
    config = tiny.config("qwen3", num_attention_heads=6, head_dim=16, num_hidden_layers=1)
    with jax.set_mesh(mesh := make_mesh(kind)):
        check_logits(tiny.model(config, mesh=mesh), config, tiny.weights(config))


def test_a_decode_step_sums_twice_in_each_block():
    model = tiny.model(CONFIG, mesh=make_mesh(shape=(1, 4)), **ROUNDED)
    step = jax.jit(jquant.LanguageModel.decode).lower(model, IDS[:, :1], model.init_cache(2, 8))
    assert traffic(step.compile()) == [("f32", (2, 1, 64))] * (1 + 2 * 2)  # One is the lookup's.


def test_generation_and_saving(whole, tmp_path):
    whole.save_pretrained(tmp_path / "whole")
    model = jquant.LanguageModel.from_pretrained(tmp_path / "whole", mesh=make_mesh(EXPLICIT))
    prompts, weights = [[1, 2, 3], [4]], tiny.dense_weights(whole)
    for prompt, new in zip(prompts, model.generate(prompts, max_new_tokens=3), strict=True):
        assert (
            new == reference_model.logits(CONFIG, weights, prompt + new)[-4:-1].argmax(-1).tolist()
        )
    model.save_pretrained(tmp_path / "again")
    saved = [(tmp_path / name / "model.safetensors") for name in ("whole", "again")]
    jax.tree.map(np.testing.assert_array_equal, *map(jquant.load, saved))


def test_a_sharded_checkpoint_is_rounded_where_it_lies(tmp_path):
    checkpoint = jquant.load(tiny.write(tmp_path / "dense", CONFIG), mesh=make_mesh(EXPLICIT))
    model = jquant.LanguageModel.from_pretrained(checkpoint, **ROUNDED)
    assert "outputs split over model" in repr(model.to_checkpoint()[UP])


@pytest.mark.kernel
def test_the_decoder_lowers_for_cuda():
    model = tiny.model(CONFIG, mesh=make_mesh(EXPLICIT), dtype="bfloat16", **ROUNDED)
    text = lower_for_cuda(lambda model: model(IDS), model.with_implementation("mosaic_gpu"))
    assert "custom_call @mosaic_gpu" in text


def test_load_spreads_each_tensor_before_it_reads_the_next(gptq_folder, monkeypatch):
    put, waiting = placement._put, []

    def count_whole_weights(tensor, target):
        alone = (a for a in jax.live_arrays() if a.ndim == 3 and len(a.devices()) == 1)
        waiting.append(sum(id(a) not in before for a in alone))
        return put(tensor, target)

    want = jquant.load(gptq_folder, cache=False)
    before = {id(a): a for a in jax.live_arrays()}
    monkeypatch.setattr(placement, "_put", count_whole_weights)
    for _ in "repacked", "from the cache":
        checkpoint = jquant.load(gptq_folder, mesh=make_mesh())
        assert max(waiting) == 1
        assert jquant.cache_path(gptq_folder).exists()
        split = dict.fromkeys([UP, DOWN, "table"], P("model", None))
        assert specs(checkpoint) == split | {"odd": P(), "gain": P()}
        np.testing.assert_array_equal(checkpoint[DOWN].dequantize(), want[DOWN].dequantize())


def test_shardings_by_pattern_or_by_function(gptq_folder):
    mesh = make_mesh()
    found = specs(
        jquant.load(gptq_folder, shardings={"*.down_*": NamedSharding(mesh, P(None, "data"))})
    )
    assert (found[DOWN], found[UP], found["table"]) == (P(None, "data"), P(None, None), P())

    def choose(name, shape):
        return P("data") if shape == (8,) else None

    found = specs(jquant.load(gptq_folder, mesh=mesh, shardings=choose))
    assert (found["gain"], found[UP]) == (P("data"), P("model", None))


def test_bad_placements_are_named(gptq_folder):
    mesh = make_mesh()
    with pytest.raises(ValueError, match=r"down_proj\.weight.*splits a group"):
        jquant.load(gptq_folder, mesh=mesh, shardings={DOWN: P(None, "model")})
    with pytest.raises(ValueError, match=r"'\*\.dwon_proj\.weight', which fits no tensor"):
        jquant.load(gptq_folder, mesh=mesh, shardings={"*.dwon_proj.weight": P()})
    with pytest.raises(TypeError, match="PartitionSpec together with mesh="):
        jquant.load(gptq_folder, shardings={UP: P("model")})
    with pytest.raises(TypeError, match=r"jax\.make_mesh"):
        jquant.load(gptq_folder, mesh=jax.devices())


def test_orbax_restores_pieces_only_as_they_were_cut(tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    weight, mesh = random_weight(100, 128), make_mesh()
    whole = weight.pack()
    w = whole.shard(NamedSharding(mesh, P("data")))
    assert w.packed.tiles.shape == whole.packed.tiles.shape  # Only the rows' places differ.
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "cut", {"w": w})
        checkpointer.save(tmp_path / "whole", {"w": whole})
        checkpointer.wait_until_finished()
        target = jax.eval_shape(lambda: whole).shard(w.sharding)
        restored = checkpointer.restore(tmp_path / "cut", {"w": target})["w"]
        np.testing.assert_array_equal(restored.dequantize("float32"), weight.exact())
        for name, other in ("cut", whole), ("whole", target):
            with pytest.raises(ValueError, match="_grid"):
                checkpointer.restore(tmp_path / name, {"w": other})


@both_meshes
def test_a_flax_layer_keeps_its_sharding_when_quantized(kind):
    nnx = pytest.importorskip("flax.nnx")
    layer, x = nnx.Linear(128, 64, rngs=nnx.Rngs(0)), random_activations(TIME, 128)
    want = (
        x @ np.asarray(jquant.quantize(layer.kernel[...].T, group_size=32).dequantize("f4"), "f8").T
    )
    layer.kernel.set_value(
        jax.device_put(layer.kernel[...], NamedSharding(make_mesh(kind), P("model")))
    )
    layer = jquant.nn.quantize_model(layer, group_size=32)
    assert layer.weight.get_value().sharding.spec == P(None, "model")
    y = run_moving_only(TIME, lambda layer, x: layer(x), layer, x)
    assert relative_error(y, want) < TOLERANCE["float32"]
