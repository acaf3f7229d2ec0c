import codecs
import json
import os
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jquant
from jquant.checkpoint import Reader, limits, progress
from tests.support.checkpoints import (
    GPTQ,
    LAYER,
    NAME,
    NORM,
    assert_exact,
    gptq_tensors,
    put,
    weight,
    write,
    write_gptq,
    write_sharded,
    write_tensors,
)

INDEX = "model.safetensors.index.json"


def assert_loads(source):
    assert_exact(jquant.load(source)[NAME], weight())


def test_dense_tensors_keep_their_dtypes_and_bits(tmp_path):
    values = np.random.default_rng(0).standard_normal((300, 500), np.float32)
    tensors = {
        str(t): values.astype(jnp.dtype(t)) for t in ("bfloat16", "float16", "float32", "bool")
    }
    tensors |= {"scalar": np.float32(3), "empty": np.zeros((0, 4), np.int8), "lora.B": values}
    loaded = jquant.load(write(tmp_path, tensors, config={"model_type": "any"}))
    assert loaded.config == {"model_type": "any"}
    assert set(loaded) == set(tensors)
    for name, array in tensors.items():
        assert isinstance(loaded[name], jax.Array)
        np.testing.assert_array_equal(loaded[name], array, strict=True)


def test_64_bit_integers_load_only_if_they_fit(tmp_path):
    assert jquant.load(write(tmp_path, {"ids": np.arange(3)}))["ids"].tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match=r"'ids'.*JAX_ENABLE_X64"):
        jquant.load(write(tmp_path, {"ids": np.array([2**40])}))


def test_a_checkpoint_is_a_mapping_and_a_pytree(tmp_path):
    (write_gptq(tmp_path) / "tokenizer.json").write_bytes(b"{}")
    loaded = jquant.load(tmp_path)
    assert repr(loaded) == "Checkpoint(2 tensors, 1 quantized)"
    identity = jax.jit(lambda checkpoint: checkpoint)
    for copy in identity(loaded), pickle.loads(pickle.dumps(loaded)):
        assert (copy.config, dict(copy.files)) == (loaded.config, {"tokenizer.json": b"{}"})
        assert_exact(copy[NAME], weight())
    assert jax.tree.structure(jquant.load(tmp_path)) == jax.tree.structure(loaded)
    assert {path[0].key for path, _ in jax.tree.leaves_with_path(loaded)} == {NAME, *NORM}
    with pytest.raises(TypeError):
        loaded.files["vocab.json"] = b""
    with pytest.raises(TypeError, match="bytes"):
        jquant.Checkpoint({}, files={"vocab.json": "{}"})


def test_a_reader_gives_the_config_before_the_weights(tmp_path):
    (write_gptq(tmp_path) / "model.safetensors").rename(tmp_path / "later")
    reader = Reader(tmp_path)
    assert (reader.config["quantization_config"], reader.format.name) == (GPTQ, "gptq")
    (tmp_path / "later").rename(tmp_path / "model.safetensors")
    assert_exact(dict(reader.tensors())[NAME], weight())
    write_gptq(tmp_path, format="gptq_v2")
    with pytest.raises(OSError, match="changed while it was read"):
        reader.load()


@pytest.mark.parametrize("name", ["quantize_config.json", "quant_config.json", "config.json"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_settings_in_any_one_file_as_any_editor_saves_it(tmp_path, name, encoding):
    write_tensors(tmp_path / "model.safetensors", gptq_tensors(weight()))
    value = {"quantization_config": GPTQ} if name == "config.json" else GPTQ
    text = json.dumps(value, indent=2).replace("\n", "\r\n")
    (tmp_path / name).write_bytes(codecs.encode(text, encoding))
    assert_loads(tmp_path)


def test_the_settings_files_come_before_the_config(tmp_path):
    write_gptq(tmp_path, format="gptq_v2")
    (tmp_path / "quant_config.json").write_text(json.dumps(GPTQ))
    assert_loads(tmp_path)
    (tmp_path / "quant_config.json").write_text(json.dumps(GPTQ | {"format": "gptq_v2"}))
    (tmp_path / "quantize_config.json").write_text(json.dumps(GPTQ))
    assert_loads(tmp_path)


def test_a_lone_autogptq_file_carries_its_own_settings(tmp_path):
    metadata = {"format": "pt", "auto_gptq_version": "0.7.1", "gptq_bits": "4"}
    write_tensors(tmp_path / "a.safetensors", gptq_tensors(weight()), metadata)
    assert_loads(tmp_path / "a.safetensors")
    assert jquant.load(tmp_path / "a.safetensors").config == {}


@pytest.mark.parametrize(
    ("file", "base"),
    [
        ("gptq_model-4bit-32g.safetensors", None),
        ("my.model-1.5.safetensors", "my.model-1.5"),
        ("model.safetensors", "renamed-since"),
    ],
)
def test_the_right_file_is_found_among_strays(tmp_path, file, base):
    write(tmp_path, gptq_tensors(weight()), GPTQ | {"model_file_base_name": base}, file=file)
    for stray in {"model.safetensors", "autogptq_model.safetensors", "a.safetensors"} - {file}:
        write_tensors(tmp_path / stray, gptq_tensors(weight(seed=1)))
    assert_loads(tmp_path)


def test_an_unexpected_name_is_taken_only_if_it_is_alone(tmp_path):
    write(tmp_path, gptq_tensors(weight()), GPTQ, file="one.safetensors")
    write_tensors(tmp_path / "autogptq_model.safetensors", NORM)
    assert_loads(tmp_path)
    write_tensors(tmp_path / "two.safetensors", NORM)
    with pytest.raises(ValueError, match=r"one\.safetensors, two\.safetensors"):
        jquant.load(tmp_path)
    assert_loads(tmp_path / "one.safetensors")
    (tmp_path / "one.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"two\.safetensors holds no gptq weights"):
        jquant.load(tmp_path)


def test_a_single_file_comes_before_an_index(tmp_path):
    """As in transformers, which leaves the index behind when it saves one file over shards."""
    write_sharded(tmp_path, gptq_tensors(weight(seed=1)), GPTQ)
    write_gptq(tmp_path)
    assert_loads(tmp_path)
    assert_exact(jquant.load(tmp_path / INDEX)[NAME], weight(seed=1))
    (tmp_path / "model-00001-of-00002.safetensors").unlink()
    assert_loads(tmp_path)
    (tmp_path / INDEX).write_text("damaged")
    assert_loads(tmp_path)


def test_spaces_tildes_and_links(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    real = write_gptq(tmp_path / "my modèls" / "a b")
    assert_loads("~/my modèls/a b")
    (tmp_path / "links").mkdir()
    for i, path in enumerate(list(real.iterdir())):  # As the Hub's download cache has them.
        (tmp_path / "links" / path.name).symlink_to(path.rename(tmp_path / f"blob{i}"))
    (tmp_path / "alias").symlink_to(tmp_path / "links")
    assert_loads(tmp_path / "alias")
    assert_loads(tmp_path / "links" / "model.safetensors")
    (tmp_path / "links" / "model.safetensors").resolve().unlink()
    with pytest.raises(FileNotFoundError, match=r"model\.safetensors is a broken link"):
        jquant.load(tmp_path / "links")


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        ("absent.safetensors", "absent.safetensors.*missing"),
        ("../outside.safetensors", "outside the checkpoint's folder"),
        ("{outside}", "outside the checkpoint's folder"),
        ("model.bin", "must be a .safetensors file"),
        (7, "must be a .safetensors file"),
    ],
)
def test_an_index_that_names_a_wrong_shard(tmp_path, shard, message):
    write_tensors(outside := tmp_path / "outside.safetensors", NORM)
    folder = write(tmp_path / "model", NORM, file="shard.safetensors")
    shard = shard.format(outside=outside) if isinstance(shard, str) else shard
    (folder / INDEX).write_text(json.dumps({"weight_map": {"model.norm.weight": shard}}))
    with pytest.raises((ValueError, OSError), match=rf"{INDEX}.*model\.norm\.weight.*{message}"):
        jquant.load(folder)


def test_a_shard_that_lacks_a_tensor(tmp_path):
    write_sharded(tmp_path, gptq_tensors(weight()), GPTQ)
    write_tensors(tmp_path / "model-00002-of-00002.safetensors", NORM)
    with pytest.raises(
        ValueError, match=rf"00002\.safetensors: tensor '{LAYER}\.qzeros' is missing"
    ):
        jquant.load(tmp_path)


@pytest.mark.parametrize(
    ("length", "what"), [(0, "header"), (5, "header"), (50, "header"), (-1, "'model.norm.weight'")]
)
def test_a_truncated_file(tmp_path, length, what):
    path = write_gptq(tmp_path) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(ValueError, match=rf"model\.safetensors is truncated.*{what}"):
        jquant.load(tmp_path)


@pytest.mark.parametrize("name", ["pytorch_model.bin", "model.pt"])
def test_pickles_are_refused_unread(tmp_path, name):
    (write(tmp_path, NORM, file="expected.safetensors") / name).write_bytes(b"not even a pickle")
    for source in tmp_path, tmp_path / name:
        with pytest.raises(ValueError, match=rf"{name}.*only safetensors"):
            jquant.load(source)


def test_a_git_lfs_pointer_is_recognised(tmp_path):
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match="git lfs pull"):
        jquant.load(tmp_path)


def entry(shape, end=4, dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [0, end]}


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"a": entry([2**20, 2**20], end=2**42)}, "truncated: tensor 'a'"),
        ({"a": entry([2**20, 2**20])}, "'a' is F32.*but is given 4"),
        ({"a": entry([0, 10**30], end=0)}, "impossible shape"),
        ({"a": entry([1] * 100)}, "impossible shape"),
        ({"a": entry([-1, -1])}, "malformed"),
        ({"a": entry([1.0])}, "malformed"),
        ({"a": 3}, "malformed"),
        ({"a": entry([8], dtype="F4")}, "'F4'"),
        ({"a": entry([1]), "b": entry([1])}, "overlaps"),
        ({"__metadata__": {"a": 1}}, "metadata"),
        ([], "JSON object"),
    ],
)
def test_an_absurd_header(tmp_path, header, message):
    text = json.dumps(header).encode()
    (tmp_path / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + bytes(4))
    with pytest.raises(ValueError, match=rf"model\.safetensors.*{message}"):
        jquant.load(tmp_path)


def test_a_header_past_the_limit(tmp_path):
    (tmp_path / "model.safetensors").write_bytes((2**60).to_bytes(8, "little") + b"{}")
    with pytest.raises(ValueError, match="the limit is 100,000,000"):
        jquant.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "limit"),
    [
        ("config.json", limits.CONFIG_BYTES),
        (INDEX, limits.HEADER_BYTES),
        ("tokenizer.json", limits.COMPANION_BYTES),
    ],
)
def test_a_small_file_past_its_limit(tmp_path, name, limit):
    with open(write(tmp_path, NORM, file="shard.safetensors") / name, "wb") as file:
        file.truncate(limit + 1)
    with pytest.raises(ValueError, match=f"{name} is too large"):
        jquant.load(tmp_path)


@pytest.mark.parametrize("depth", [limits.JSON_DEPTH, 10**6])
def test_a_config_nested_past_the_limit(tmp_path, depth):
    (write(tmp_path, NORM) / "config.json").write_text('{"a":' + "[" * depth + "]" * depth + "}")
    with pytest.raises(ValueError, match=r"config\.json is nested too deeply"):
        jquant.load(tmp_path)


@pytest.mark.parametrize("text", [b"", b"{", b"[]", b'{"a": "\xe9"}'])
def test_a_config_that_is_not_a_json_object(tmp_path, text):
    (write(tmp_path, NORM) / "config.json").write_bytes(text)
    with pytest.raises(ValueError, match=r"config\.json .*JSON"):
        jquant.load(tmp_path)


def test_wrong_sources(tmp_path):
    for source in tmp_path / "absent", "./absent", "a/b/c", "absent.safetensors":
        with pytest.raises(FileNotFoundError, match=f"No such file or folder: '{source}'"):
            jquant.load(source)
    with pytest.raises(FileNotFoundError, match=r"has no model\.safetensors"):
        jquant.load(tmp_path)
    with pytest.raises(ValueError, match="revision='v2' applies to a Hub id"):
        jquant.load(tmp_path, revision="v2")
    with pytest.raises(ValueError, match="Hub id or a path"):
        jquant.load("")
    with pytest.raises(TypeError, match="NoneType"):
        jquant.load(None)


def test_only_a_long_load_shows_progress(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_PROGRESS_BARS", False)
    monkeypatch.setattr(progress, "DELAY_SECONDS", 3600)
    jquant.load(write(tmp_path, NORM))
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    jquant.load(tmp_path)
    out, err = capsys.readouterr()
    assert out == "" and "Loading weights: 100%" in err
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_PROGRESS_BARS", True)
    jquant.load(tmp_path)
    assert capsys.readouterr() == ("", "")


def test_a_source_in_no_users_home_or_in_a_loop_of_links(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.symlink("loop", "loop")
    for source in "~nouser/x", "loop", "./loop/x":
        with pytest.raises(FileNotFoundError, match=source):
            jquant.load(source)


def test_gguf_is_named(tmp_path):
    put(tmp_path, {"a/m.Q4_0.GGUF": b"GGUF" * 4, "b/model.safetensors": b"GGUF" * 4})
    put(write(tmp_path / "c", NORM, file="lora.safetensors"), {"m.gguf": b"GGUF"})
    for source in "a", "a/m.Q4_0.GGUF", "b", "c", "absent.gguf":
        with pytest.raises(ValueError, match="GGUF is not supported") as error:
            jquant.load(tmp_path / source)
        assert "pickle" not in str(error.value)
    with pytest.raises(ValueError, match="GGUF is not supported"):
        jquant.LanguageModel.from_pretrained(tmp_path / "a")


def test_too_many_chat_templates(tmp_path):
    names = [f"additional_chat_templates/{i}.jinja" for i in range(limits.COMPANION_FILES + 1)]
    with pytest.raises(ValueError, match="the limit is 128"):
        jquant.load(put(write(tmp_path, NORM), dict.fromkeys(names, b"")))


def test_a_folder_is_listed_as_often_for_many_shards_as_for_few(tmp_path, monkeypatch):
    listings, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listings.append(path) or scandir(path))
    counts = []
    for shards in 2, 12:
        folder = tmp_path / str(shards)
        jquant.save({str(i): np.ones(1) for i in range(shards)}, folder, max_shard_bytes=1)
        listings.clear()
        jquant.save(jquant.load(folder), folder, max_shard_bytes=1)
        counts.append(len(listings))
    assert counts[0] == counts[1]
