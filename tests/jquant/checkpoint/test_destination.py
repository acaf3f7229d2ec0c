"""A save replaces the checkpoint that a folder loads as, and harms no other file."""

import json
import os

import hypothesis
import pytest
from hypothesis import strategies as st

import jquant
from jquant.checkpoint import check_output
from tests.support.checkpoints import (
    GPTQ,
    NAME,
    NORM,
    assert_exact,
    gptq_tensors,
    put,
    snapshot,
    weight,
    write,
    write_gptq,
    write_sharded,
    write_tensors,
)

CONFIG = {"model_type": "llama", "hidden_size": 64}
TOKENIZER = {"model": {"type": "BPE", "vocab": {"a": 0}}}
TEMPLATE, INDEX = "additional_chat_templates/rag.jinja", "model.safetensors.index.json"
FILES = {"tokenizer.json": json.dumps(TOKENIZER).encode(), TEMPLATE: b"{{ documents }}"}
OLD_NAME = "gptq_model-4bit-32g.safetensors"


def model(files=FILES, config=CONFIG):
    return jquant.Checkpoint({NAME: weight().pack()}, config, files)


def assert_refused(folder, named, format="gptq_v2"):
    """Both the save and the early check name the file, and nothing changes."""
    source = put(write(folder.with_name("source"), NORM, config=CONFIG), FILES)
    before = snapshot(folder)
    with pytest.raises(ValueError, match=named):
        check_output(source, folder, format)
    with pytest.raises(ValueError, match=named):
        jquant.save(model(), folder, format=format)
    assert snapshot(folder) == before


def assert_saves(folder, checkpoint):
    jquant.save(checkpoint, folder, format="gptq_v2")
    loaded = jquant.load(folder, cache=False)
    assert_exact(loaded[NAME], weight())
    return loaded


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_a_dense_model_beside_the_quantized_one(out):
    write(out, gptq_tensors(weight()), GPTQ, file=OLD_NAME)
    write_tensors(out / "model.safetensors", NORM)
    assert_refused(out, "model.safetensors would be overwritten")
    (out / "model.safetensors").rename(out / "a.safetensors")
    put(out, {INDEX: {"weight_map": dict.fromkeys(NORM, "a.safetensors")}})
    assert_refused(out, INDEX)


def test_a_dense_model_beside_a_quantized_one_whose_settings_are_damaged(out):
    write(out, gptq_tensors(weight()), file=OLD_NAME)
    write_tensors(put(out, {"quantize_config.json": b"{"}) / "model.safetensors", NORM)
    assert_refused(out, OLD_NAME)


def test_other_quantized_weights_keep_their_settings(out):
    jquant.save(model(), out, format="gptq")
    write_tensors(out / "x.safetensors", gptq_tensors(weight(seed=1)))
    assert_refused(out, "x.safetensors would be read with other quantization settings")
    jquant.save(model(), out, format="gptq")  # The settings stay the same.
    assert_exact(jquant.load(out / "x.safetensors")[NAME], weight(seed=1))


def test_a_lone_quantized_file_of_any_name_is_the_checkpoint(out):
    assert_saves(write(out, gptq_tensors(weight(seed=1)), GPTQ, file="x.safetensors"), model())
    assert not (out / "x.safetensors").exists()


@pytest.mark.parametrize("name", ["consolidated.safetensors", "pytorch_model.bin"])
def test_weights_of_another_kind_keep_their_config(out, name):
    assert_refused(write(out, NORM, file=name, config=CONFIG), f"{name} would lose its config")
    (out / "config.json").unlink()
    assert_saves(out, model())
    assert (out / name).exists()


def test_shards_that_a_single_file_hides(out):
    write_gptq(write_sharded(out, gptq_tensors(weight()), GPTQ))
    assert_refused(out, INDEX)
    for shard in out.glob("model-*"):
        shard.unlink()
    assert_saves(out, model())
    assert not (out / INDEX).exists()
    assert_saves(put(out, {INDEX: {"weight_map": {NAME: "model.safetensors"}}}), model())


def test_a_stray_file_with_the_name_of_a_new_shard(out):
    write_tensors(write(out, NORM) / "model-00001-of-00002.safetensors", NORM)
    before = snapshot(out)
    with pytest.raises(ValueError, match="model-00001-of-00002"):
        jquant.save({"a": NORM["model.norm.weight"]} | NORM, out, max_shard_bytes=1)
    assert snapshot(out) == before


@pytest.mark.parametrize("damaged", [INDEX, "config.json", "model-00001-of-00002.safetensors"])
def test_a_damaged_checkpoint_is_replaced(out, damaged):
    put(write_sharded(out, gptq_tensors(weight()), GPTQ), {damaged: b"damaged"})
    assert_saves(out, model({}))
    assert set(snapshot(out)) == {"config.json", "quantize_config.json", "model.safetensors"}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("config.json", {"learning_rate": 3}),
        ("config.json", {"model_type": "bert"}),
        ("config.json", b"not JSON"),
        ("vocab.txt", b"my words"),
        ("tokenizer.json", {"model": {"type": "BPE", "vocab": {"mine": 0}}}),
        ("generation_config.json", {"seed": 1}),
        ("quant_config.json", {"fund": "momentum"}),
        (TEMPLATE, b"mine"),
    ],
)
def test_the_users_own_file_in_a_folder_with_no_weights(out, name, content):
    assert_refused(put(out, {name: content}), name)


def test_a_config_and_a_tokenizer_saved_ahead_of_the_weights(out):
    ahead = {
        "config.json": CONFIG | {"transformers_version": "5.27.1"},
        "generation_config.json": {"eos_token_id": 2},
        "tokenizer.json": TOKENIZER | {"padding": None},
        "merges.txt": b"",
    }
    assert_refused(put(out, ahead | {"vocab.txt": b"my words"}), ": vocab.txt would be taken")
    (out / "vocab.txt").unlink()
    assert set(assert_saves(out, model()).files) >= {"generation_config.json", "merges.txt", *FILES}


def test_bare_weights_leave_another_programs_files_as_they_are(out):
    mine = {"config.json": b'{"width":  64}', "vocab.txt": b"my words"}
    put(out, mine)
    for _ in range(2):
        assert assert_saves(out, {NAME: weight().pack()}).config == {"width": 64}
        assert mine.items() <= snapshot(out).items()


@pytest.mark.parametrize("config", [CONFIG, CONFIG | {"eos_token_id": 7}])
def test_none_of_the_old_models_files_outlives_it(out, config):
    old = FILES | {"generation_config.json": b'{"eos_token_id": 3}', "added_tokens.json": b"{}"}
    jquant.save(model(old), out)
    assert_saves(put(out, {"quantization_config.json": GPTQ}), model({}, config))
    assert set(os.listdir(out)) == {"config.json", "quantize_config.json", "model.safetensors"}


def test_a_tokenizer_saved_apart_outlives_saves_of_the_same_model(out):
    put(out, FILES)
    for _ in range(2):
        assert FILES.items() <= assert_saves(out, model({})).files.items()
    assert "tokenizer.json" not in assert_saves(out, model({}, {"model_type": "other"})).files


def test_nothing_is_written_through_a_link(out, tmp_path):
    other = put(write_gptq(tmp_path / "other", weight(seed=1)), {TEMPLATE: b"theirs"})
    before = snapshot(other)
    out.mkdir()
    for path in other.iterdir():
        (out / path.name).symlink_to(path)
    assert assert_saves(out, model()).files[TEMPLATE] == FILES[TEMPLATE]
    assert snapshot(other) == before


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize("linked", ["model.safetensors", "config.json"])
def test_an_output_that_holds_the_sources_files(out, tmp_path, link, linked):
    source = write(tmp_path / "links", NORM, config=CONFIG)
    check_output(source, write(out, NORM, config=CONFIG), "gptq")
    (source / linked).unlink()
    link(out / linked, source / linked)
    with pytest.raises(ValueError, match=f"holds the dense model, which would be lost.*{linked}"):
        check_output(source, out, "gptq")


def test_an_output_that_is_the_source(out, tmp_path):
    (tmp_path / "alias").symlink_to(write(out, NORM, config=CONFIG))
    for source in out, out / "model.safetensors", tmp_path / "alias":
        with pytest.raises(ValueError, match="would be lost"):
            check_output(source, out, "gptq")
        check_output(source, out, "gptq", in_place=True)
    check_output(out, out / "quantized", "gptq")


def test_a_destination_in_no_users_home_or_in_a_loop_of_links(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.symlink("loop", "loop")
    for folder in "~nouser/x", "loop", "loop/x":
        with pytest.raises(OSError, match=folder):
            jquant.save(NORM, folder)
    assert os.listdir() == ["loop"]


NAMES = ["config.json", "quant_config.json", "vocab.txt", "tokenizer.json", TEMPLATE, "notes.txt"]
NAMES += ["x.safetensors", "model.bin", "model-00001-of-00002.safetensors", "merges.txt"]


@hypothesis.settings(max_examples=40)
@hypothesis.given(names=st.sets(st.sampled_from(NAMES), max_size=3))
def test_two_saves_never_change_a_file_that_was_no_part_of_a_model(tmp_path_factory, names):
    mine = dict.fromkeys(names, b'{"mine": 1}')
    folder = put(tmp_path_factory.mktemp("project"), mine)
    try:
        for kind in "llama", "qwen2":
            jquant.save(jquant.Checkpoint(NORM, {"model_type": kind}, FILES), folder)
    except ValueError:
        assert snapshot(folder) == mine
    assert mine.items() <= snapshot(folder).items()
