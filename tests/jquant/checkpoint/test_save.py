import concurrent.futures
import itertools
import json
import os
import shutil

import hypothesis
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import jquant
from pallas_kernels import LAYOUT_VERSION
from tests.support.checkpoints import (
    GPTQ,
    NAME,
    NORM,
    assert_exact,
    gptq_tensors,
    read_settings,
    read_tensors,
    weight,
    write,
    write_gptq,
    write_tensors,
)

FORMATS = ["jquant", "gptq", "awq", "marlin", "compressed-tensors"]


def checkpoint(seed):
    """A checkpoint in which every file tells the seed."""
    tensors = {NAME: weight(seed=seed).pack(), "norm.weight": np.full(4, seed, np.float32)}
    files = {"tokenizer.json": b"%d" % seed, f"additional_chat_templates/{seed}.jinja": b""}
    return jquant.Checkpoint(tensors, {"seed": seed}, files)


def whole_seed(folder):
    """The seed of the checkpoint in `folder`, whose files must all agree."""
    loaded = jquant.load(folder, cache=False)
    seed = loaded.config["seed"]
    assert_exact(loaded[NAME], weight(seed=seed))
    assert loaded["norm.weight"].tolist() == [seed] * 4
    assert loaded.files["tokenizer.json"] == b"%d" % seed
    assert [n for n in loaded.files if "/" in n] == [f"additional_chat_templates/{seed}.jinja"]
    return seed


def names_in(folder):
    return {path.name for path in folder.iterdir()}


def test_every_format_converts_to_every_other_in_place(tmp_path):
    w = weight(256, 256, group_size=128, symmetric=True)
    files = {"tokenizer.json": b"{}", "chat_template.jinja": b"\xc3\xa9\r\n"}
    jquant.save(jquant.Checkpoint({NAME: w.pack()} | NORM, {"model_type": "any"}, files), tmp_path)
    for format in itertools.chain(*itertools.permutations(FORMATS, 2)):
        jquant.save(jquant.load(tmp_path), tmp_path, format=format)
        loaded = jquant.load(tmp_path)
        assert_exact(loaded[NAME], w)
        assert loaded.config["model_type"] == "any"
        assert files.items() <= loaded.files.items()
        assert json.loads(loaded.files["quantize_config.json"]) == read_settings(tmp_path)
        assert names_in(tmp_path) == {
            "config.json",
            "quantize_config.json",
            "model.safetensors",
            *files,
        }


@hypothesis.settings(suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture])
@hypothesis.given(
    bits=st.sampled_from([2, 3, 4, 8]),
    seed=st.integers(0, 2**16),
    symmetric=st.booleans(),
    format=st.sampled_from(["jquant", "gptq", "gptq_v2", "compressed-tensors"]),
    limit=st.integers(1, 20_000),
)
def test_weights_survive_any_format_and_shard_size(tmp_path, bits, seed, symmetric, format, limit):
    weights = {"a.weight": weight(bits=bits, seed=seed, symmetric=symmetric), "b.weight": weight()}
    tensors = {name: w.pack() for name, w in weights.items()} | NORM
    jquant.save(tensors, tmp_path, format=format, max_shard_bytes=limit)
    loaded = jquant.load(tmp_path)
    assert set(loaded) == set(tensors)
    for name, w in weights.items():
        assert_exact(loaded[name], w)


def test_the_jquant_format_holds_any_name_and_orientation(tmp_path):
    w = weight(shuffled=True)
    tensors = {"kernel": w.pack().T, "a.qweight": np.arange(6, dtype=np.int32).reshape(2, 3).T}
    jquant.save(tensors | {"step": jnp.bfloat16(3)}, tmp_path)
    assert read_settings(tmp_path) == {
        "quant_method": "jquant",
        "format_version": 1,
        "layout_version": LAYOUT_VERSION,
    }
    for name in "config.json", "quantize_config.json":
        (tmp_path / name).unlink()  # The weights file is enough.
    loaded = jquant.load(tmp_path)
    assert_exact(loaded["kernel"].T, w)
    assert loaded["a.qweight"].tolist() == [[0, 3], [1, 4], [2, 5]]
    assert (loaded["step"].shape, loaded["step"].dtype) == ((), jnp.bfloat16)


@pytest.mark.parametrize("key", ["format_version", "layout_version"])
def test_a_newer_version_is_refused(tmp_path, key):
    jquant.save(checkpoint(0), tmp_path)
    (tmp_path / "quantize_config.json").write_text(json.dumps(read_settings(tmp_path) | {key: 99}))
    with pytest.raises(ValueError, match=f"{key} is 99.*Upgrade"):
        jquant.load(tmp_path)


def test_packed_weights_that_have_lost_their_description(tmp_path):
    jquant.save(checkpoint(0), tmp_path)
    write_tensors(tmp_path / "model.safetensors", read_tensors(tmp_path))
    with pytest.raises(ValueError, match="jquant_tiles' has no description"):
        jquant.load(tmp_path)


def test_dense_weights_are_saved_with_no_settings(tmp_path):
    loaded = jquant.load(write_gptq(tmp_path))
    dense = jquant.Checkpoint({NAME: loaded[NAME].dequantize()}, loaded.config, loaded.files)
    jquant.save(checkpoint(0), tmp_path)
    jquant.save(dense, tmp_path)
    assert "quantize_config.json" not in names_in(tmp_path)
    assert jquant.load(tmp_path).config == {}


def test_large_weights_are_sharded_and_old_shards_removed(tmp_path):
    jquant.save(checkpoint(0), tmp_path, format="gptq")
    jquant.save(checkpoint(1), tmp_path, format="gptq", max_shard_bytes=100)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    stored = read_tensors(tmp_path)
    assert set(index["weight_map"]) == set(stored)
    assert index["metadata"]["total_size"] == sum(array.nbytes for array in stored.values())
    assert {path.name for path in tmp_path.glob("*.safetensors")} == {
        "model-00001-of-00002.safetensors",
        "model-00002-of-00002.safetensors",
    }
    assert whole_seed(tmp_path) == 1
    jquant.save(checkpoint(2), tmp_path)
    assert [path.name for path in tmp_path.glob("model*")] == ["model.safetensors"]


def test_the_old_checkpoint_goes_and_other_files_stay(tmp_path, monkeypatch):
    write(tmp_path, gptq_tensors(weight()), GPTQ, file="gptq_model-4bit-32g.safetensors")
    others = {"notes.txt", "other.safetensors"}
    for name in *others, "chat_template.jinja":
        (tmp_path / name).write_text("mine")
    monkeypatch.chdir(tmp_path)
    jquant.save(checkpoint(1), ".", format="awq")
    ours = {"config.json", "quantize_config.json", "model.safetensors", "tokenizer.json"}
    ours.add("additional_chat_templates")
    assert names_in(tmp_path) == ours | others
    assert whole_seed(".") == 1
    assert (tmp_path / "model.safetensors").stat().st_mode == (
        tmp_path / "notes.txt"
    ).stat().st_mode


def test_bare_tensors_keep_the_folders_config_and_tokenizer(tmp_path):
    jquant.save(checkpoint(1), tmp_path)
    jquant.save(dict(jquant.load(tmp_path)), tmp_path, format="gptq")
    assert whole_seed(tmp_path) == 1


@pytest.mark.parametrize(("old_limit", "new_limit"), [(100, 10**9), (10**9, 100), (100, 100)])
def test_a_save_stopped_at_any_step_leaves_one_whole_checkpoint(
    tmp_path, monkeypatch, old_limit, new_limit
):
    folder, snapshots = tmp_path / "model", []
    jquant.save(checkpoint(0), folder, format="gptq", max_shard_bytes=old_limit)

    def photographed(action):  # A copy of the folder is what a kill at that moment would leave.
        def call(*args, **kwargs):
            snapshots.append(shutil.copytree(folder, tmp_path / str(len(snapshots))))
            return action(*args, **kwargs)

        return call

    with monkeypatch.context() as patch:
        for name in "rename", "replace", "unlink", "rmdir", "fsync":
            patch.setattr(os, name, photographed(getattr(os, name)))
        jquant.save(checkpoint(1), folder, format="awq", max_shard_bytes=new_limit)
    seeds = [whole_seed(snapshot) for snapshot in snapshots]
    assert seeds == sorted(seeds) and set(seeds) == {0, 1}
    for snapshot in snapshots:
        jquant.save(checkpoint(2), snapshot)
        assert whole_seed(snapshot) == 2
        assert len(names_in(snapshot)) == 5


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_a_failed_save_changes_nothing(tmp_path, monkeypatch, error):
    def fail(*_):
        raise error

    jquant.save(checkpoint(0), tmp_path / "old")
    before = set(tmp_path.rglob("*"))
    monkeypatch.setattr("safetensors.numpy.save_file", fail)
    for name in "old", "new":
        with pytest.raises(error):
            jquant.save(checkpoint(1), tmp_path / name)
    assert set(tmp_path.rglob("*")) == before
    assert whole_seed(tmp_path / "old") == 0


def test_loads_and_saves_at_once(tmp_path):
    def keep_saving(seed, format):
        for i in range(8):
            jquant.save(
                checkpoint(seed), tmp_path, format=format, max_shard_bytes=1 + i % 2 * 10**6
            )

    jquant.save(checkpoint(0), tmp_path)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        savers = [pool.submit(keep_saving, 1, "gptq"), pool.submit(keep_saving, 2, "awq")]
        while not all(saver.done() for saver in savers):
            whole_seed(tmp_path)
        for saver in savers:
            saver.result()
    assert whole_seed(tmp_path) in (1, 2)


def test_wrong_arguments(tmp_path):
    (tmp_path / "file").touch()
    out = tmp_path / "out"
    for error, message, tensors, folder, options in [
        (ValueError, "format must be one of.*'gguf'", NORM, out, {"format": "gguf"}),
        (ValueError, "max_shard_bytes.*'5GB'", NORM, out, {"max_shard_bytes": "5GB"}),
        (ValueError, "no tensors", {}, out, {}),
        (ValueError, "empty string", NORM, "", {}),
        (ValueError, "plain name", jquant.Checkpoint(NORM, files={"../x": b""}), out, {}),
        (TypeError, "mapping; got list", [], out, {}),
        (TypeError, "'a' must be an array.*dict", {"a": NORM}, out, {}),
        (TypeError, "'a' has the dtype", {"a": np.array(["x"])}, out, {}),
        (NotADirectoryError, "file is a file", NORM, tmp_path / "file" / "out", {}),
    ]:
        with pytest.raises(error, match=message):
            jquant.save(tensors, folder, **options)
    assert names_in(tmp_path) == {"file"}
