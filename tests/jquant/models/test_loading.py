import json
import pickle

import jax
import numpy as np
import pytest

import jquant
from jquant import LanguageModel, QuantizedArray
from tests.support import reference_model, tiny
from tests.support.weights import random_weight, relative_error

CONFIG, TIED = tiny.config(), tiny.config(tie_word_embeddings=True)
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
UP = "model.layers.1.mlp.up_proj"


def assert_same_weights(a, b):
    assert jax.tree.structure(a.decoder) == jax.tree.structure(b.decoder)
    jax.tree.map(np.testing.assert_array_equal, a.decoder, b.decoder)


def quantized_bits(model):
    return {n: w.bits for n, w in model.to_checkpoint().items() if isinstance(w, QuantizedArray)}


def test_bits_reach_the_linear_layers_and_embedding_bits_the_tables():
    linears = {name: 4 for name in tiny.weights(CONFIG) if "_proj" in name}
    assert quantized_bits(tiny.model(CONFIG, bits=4)) == linears
    assert quantized_bits(tiny.model(CONFIG, embedding_bits=8)) == {EMBEDDING: 8, HEAD: 8}
    assert tiny.model(CONFIG, bits=4).to_checkpoint()[f"{UP}.weight"].group_size == 64


@pytest.mark.parametrize("stored", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD]])
def test_a_tied_table_is_one_copy(stored):
    tensors = tiny.weights(TIED)
    table = tensors.pop(EMBEDDING)
    model = tiny.model(TIED, tensors | dict.fromkeys(stored, table), embedding_bits=8)
    others = sum(4 * tensor.size for tensor in tensors.values())
    one_copy = jquant.quantize(table, bits=8, group_size=64).nbytes
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(model)) == others + one_copy == model.nbytes


def test_a_head_that_differs_from_its_tied_embedding_is_used_and_saved():
    saved = tiny.model(TIED, tiny.weights(CONFIG)).to_checkpoint()
    np.testing.assert_array_equal(saved[HEAD], tiny.weights(CONFIG)[HEAD])
    assert saved.config["tie_word_embeddings"] is False


def test_tensors_that_cannot_matter_are_dropped():
    extras = {f"{UP}.bias": np.zeros(128, np.float16), "model.rotary_emb.inv_freq": np.ones(8)}
    assert_same_weights(tiny.model(CONFIG, tiny.weights(CONFIG) | extras), tiny.model(CONFIG))
    with pytest.warns(UserWarning, match="v_head.weight"):
        tiny.model(CONFIG, tiny.weights(CONFIG) | {"v_head.weight": np.ones((1, 64), np.float16)})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{UP}.weight": None}, f"lacks {UP}.weight"),
        ({HEAD: None}, "lacks lm_head.weight"),
        ({"model.layers.0.self_attn.k_proj.bias": None}, "lacks .*k_proj.bias"),
        ({f"{UP}.weight": np.ones((64, 128), np.float16)}, rf"{UP}.* \[64, 128\].* \[128, 64\]"),
        ({f"{UP}.weight": np.ones((128, 64), np.int8)}, f"{UP}.* int8"),
        ({f"{UP}.bias": np.ones(128, np.float16)}, f"{UP}.bias.* not zero"),
        ({"model.layers.2.input_layernorm.weight": np.ones(64, np.float16)}, "model.layers.2"),
    ],
)
def test_an_unsound_model_is_refused_by_tensor(changes, message):
    config = tiny.config("qwen2")
    tensors = {name: t for name, t in (tiny.weights(config) | changes).items() if t is not None}
    with pytest.raises((ValueError, TypeError), match=message):
        tiny.model(config, tensors)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 5}, "bits must be one of .* got 5"),
        ({"embedding_bits": "4"}, "embedding_bits must be one of"),
        ({"bits": 4, "group_size": 0}, "group_size must be"),
        ({"group_size": 64}, "no effect without bits"),
        ({"dtype": "int8"}, "dtype must be .* got int8"),
        ({"dtype": "half-ish"}, "dtype must be .*half-ish"),
        ({"implementation": "triton"}, "implementation must be .*triton"),
    ],
)
def test_bad_options_are_refused_before_any_file_is_read(options, message):
    with pytest.raises(ValueError, match=message):
        LanguageModel.from_pretrained("/no/such/model", **options)


def test_an_architecture_is_refused_before_its_weights_are_read(tmp_path):
    tiny.write(tmp_path, tiny.config("gemma"), files={"model.safetensors": b"damaged"})
    with pytest.raises(ValueError, match="gemma"):
        LanguageModel.from_pretrained(tmp_path)


def test_weights_with_no_config(tmp_path):
    (tiny.write(tmp_path, CONFIG) / "config.json").unlink()
    with pytest.raises(FileNotFoundError, match=r"no config\.json"):
        LanguageModel.from_pretrained(tmp_path)


def test_a_dense_model_is_saved_as_it_was_read(tmp_path):
    config, files = tiny.config("qwen2"), tiny.tokenizer_files()
    source = tiny.write(tmp_path / "source", config, files=files)
    LanguageModel.from_pretrained(source, dtype="float32").save_pretrained(tmp_path / "saved")
    saved, original = jquant.load(tmp_path / "saved", cache=False), tiny.weights(config)
    assert set(saved) == set(original)
    for name, tensor in original.items():
        np.testing.assert_array_equal(np.asarray(saved[name]), tensor, strict=True)
    assert json.loads((tmp_path / "saved/config.json").read_text()).items() >= config.items()
    assert (tmp_path / "saved/tokenizer.json").read_bytes() == files["tokenizer.json"]


def test_a_quantized_model_survives_saving_and_is_not_quantized_again(tmp_path):
    model = tiny.model(TIED, bits=4, embedding_bits=8)
    model.save_pretrained(tmp_path)
    assert_same_weights(LanguageModel.from_pretrained(tmp_path, dtype="float32"), model)
    for option in "bits", "embedding_bits":
        with pytest.raises(ValueError, match=f"^{option}=4 .* already quantized"):
            LanguageModel.from_pretrained(tmp_path, **{option: 4})


@pytest.mark.parametrize("orders", [(1, 1, 1), (1, 1, 2)], ids=["one order", "two orders"])
def test_act_order_layers_come_back_as_stored_whether_joined_or_not(orders):
    config = tiny.config("qwen2", num_hidden_layers=1, head_dim=32)
    tensors, stored = tiny.weights(config), {}
    for i, (name, order) in enumerate(zip("qkv", orders, strict=True)):
        name = f"model.layers.0.self_attn.{name}_proj.weight"
        stored[name] = random_weight(*tensors[name].shape, group_size=32, seed=i)
        stored[name].g_idx = np.random.default_rng(order).permutation(stored[name].g_idx)
    model = tiny.model(config, tensors | {name: w.pack() for name, w in stored.items()})
    assert len(model.decoder.blocks[0].qkv_proj) == (1 if len(set(orders)) == 1 else 3)

    expected, ids = tensors | {name: w.exact() for name, w in stored.items()}, tiny.token_ids(5)
    assert relative_error(model(ids[None])[0], reference_model.logits(config, expected, ids)) < 1e-5
    for name, w in tiny.dense_weights(model).items():
        np.testing.assert_array_equal(w, expected[name].astype("f4"))


def test_two_loads_are_one_pytree_type():
    a, b = (tiny.model(CONFIG, files=tiny.tokenizer_files()) for _ in range(2))
    assert a.tokenizer.encode("a") == [tiny.BOS, 97]
    assert jax.tree.structure(a) == jax.tree.structure(b)
    assert_same_weights(pickle.loads(pickle.dumps(a)), a)
    assert repr(a) == "LanguageModel(llama, 2 layers, hidden size 64, float32, 0.4 MB)"


def test_switching_the_implementation_copies_nothing():
    model = tiny.model(TIED, bits=4)
    switched = model.with_implementation("mosaic_gpu")
    assert all(a is b for a, b in zip(*map(jax.tree.leaves, (model, switched)), strict=True))
    with pytest.raises(jquant.KernelUnavailableError):  # The kernels take no float32.
        switched(tiny.token_ids(1, 4))
