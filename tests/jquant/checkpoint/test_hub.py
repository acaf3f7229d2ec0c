import time

import pytest
from huggingface_hub import constants

import jquant
from jquant import cli
from jquant.checkpoint import Reader, check_output
from tests.support import hub as mock
from tests.support.checkpoints import (
    GPTQ,
    NAME,
    assert_exact,
    gptq_tensors,
    put,
    snapshot,
    weight,
    write_gptq,
    write_sharded,
)
from tests.support.float_checkpoints import DIALECTS

REPO = "someone/model"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with mock.serve(monkeypatch, tmp_path / "home") as server:
        yield server


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """How long huggingface_hub would have slept between its tries."""
    seconds = []
    monkeypatch.setattr(time, "sleep", seconds.append)
    return seconds


def test_only_the_needed_files_are_downloaded_and_only_once(hub, tmp_path):
    folder = write_sharded(tmp_path / "repo", gptq_tensors(weight()), GPTQ)
    template = "additional_chat_templates/tool_use.jinja"
    put(folder, companions := {"tokenizer.json": b"{}", template: b"{{ tools }}"})
    needed = sorted(snapshot(folder))
    for name in "README.md", "pytorch_model.bin", "model.gguf", "other.safetensors":
        (folder / name).write_text("not needed")
    hub.publish(REPO, folder)
    reader = Reader(REPO)
    assert (reader.config["quantization_config"], reader.files) == (GPTQ, companions)
    entry = jquant.cache_path(REPO)
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]
    for _ in range(2):
        assert_exact(jquant.load(REPO)[NAME], weight())
    assert sorted(hub.downloads) == needed
    assert entry.is_file()


def test_modelopts_settings_file_is_fetched(hub, tmp_path):
    stored = DIALECTS["modelopt w4a16"]
    side = {"hf_quant_config.json": {"quantization": {"quant_algo": "NVFP4"}}}
    hub.publish(REPO, put(stored._replace(settings=None).write(tmp_path / "repo"), side))
    assert jquant.load(REPO)[NAME].encoding == "nvfp4"


def test_inspect_shows_nf4_as_a_column_until_it_is_downloaded(hub, tmp_path, capsys):
    hub.publish(REPO, DIALECTS["nf4"].write(tmp_path / "repo"))
    cli.main(["inspect", REPO])
    assert capsys.readouterr().out.split()[-6:-2] == ["[8192,", "1]", "nf4", "64"]
    assert "model.safetensors" not in hub.downloads


def test_revisions_have_their_own_weights_and_entries(hub, tmp_path):
    first = hub.publish(REPO, write_gptq(tmp_path / "a"))
    hub.publish(REPO, write_gptq(tmp_path / "b", weight(seed=1)), branch="gptq/other")
    assert_exact(jquant.load(REPO)[NAME], weight())
    assert_exact(jquant.load(REPO, revision="gptq/other")[NAME], weight(seed=1))
    stale = jquant.cache_path(REPO)
    assert stale.is_file()
    hub.publish(REPO, write_gptq(tmp_path / "c", weight(seed=2)))
    assert_exact(jquant.load(REPO)[NAME], weight(seed=2))
    assert_exact(jquant.load(REPO, revision=first)[NAME], weight())
    assert not stale.exists() and jquant.cache_path(REPO, revision="gptq/other").is_file()


def test_one_load_reads_one_commit(hub, tmp_path):
    hub.publish(REPO, write_gptq(tmp_path / "a"))
    reader = Reader(REPO)
    hub.publish(REPO, write_gptq(tmp_path / "b", weight(seed=1)))
    assert_exact(reader.load()[NAME], weight())


@pytest.mark.parametrize("gated", [False, True])
def test_the_token_is_sent(hub, tmp_path, monkeypatch, gated):
    hub.publish(REPO, write_gptq(tmp_path / "repo"), token="hf_made_up", gated=gated)
    with pytest.raises(OSError, match=f"{REPO}.*{'gated' if gated else 'private'}.*HF_TOKEN"):
        jquant.load(REPO)
    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    assert_exact(jquant.load(REPO)[NAME], weight())


def test_offline_mode_uses_what_was_downloaded(hub, tmp_path, monkeypatch):
    commit = hub.publish(REPO, write_gptq(tmp_path / "repo"))
    hub.publish("someone/half", tmp_path / "repo")
    jquant.load(REPO)
    Reader("someone/half")
    entry, requests = jquant.cache_path(REPO), hub.requests
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for revision in None, commit:
        assert_exact(jquant.load(REPO, revision=revision)[NAME], weight())
    assert jquant.cache_path(REPO) == entry
    with pytest.raises(FileNotFoundError, match=r"someone/else.*HF_HUB_OFFLINE"):
        jquant.load("someone/else")
    with pytest.raises(FileNotFoundError, match=r"offline.*has no model\.safetensors"):
        jquant.load("someone/half")
    assert hub.requests == requests


def test_an_outage_uses_what_was_downloaded(hub, tmp_path, waits):
    hub.publish(REPO, write_gptq(tmp_path / "repo"))
    jquant.load(REPO)
    hub.is_down = True
    assert_exact(jquant.load(REPO)[NAME], weight())
    assert not waits
    with pytest.raises(OSError, match=r"someone/else.*could not be read from the Hub.*503"):
        jquant.load("someone/else")


def test_wrong_ids_and_revisions_are_named(hub, tmp_path):
    hub.publish(REPO, write_gptq(tmp_path / "repo"))
    for name in "someone/typo", "some--one/model":
        with pytest.raises(FileNotFoundError, match=f"'{name}' is neither a path"):
            jquant.load(name)
    with pytest.raises(FileNotFoundError, match="no revision 'v9'"):
        jquant.load(REPO, revision="v9")


def test_refusals_come_before_any_weights_are_downloaded(hub, tmp_path):
    hub.publish(REPO, write_gptq(tmp_path / "a", quant_method="exl2"))
    with pytest.raises(ValueError, match="exl2"):
        jquant.load(REPO)
    (write_gptq(tmp_path / "b") / "model.safetensors").rename(tmp_path / "b" / "model.bin")
    hub.publish(REPO, tmp_path / "b")
    with pytest.raises(ValueError, match=r"model\.bin"):
        jquant.load(REPO)
    assert set(hub.downloads) == {"config.json"}


def test_inspect_downloads_no_weights(hub, tmp_path, capsys, monkeypatch):
    hub.publish(REPO, write_gptq(tmp_path / "repo"), token="hf_made_up")
    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    monkeypatch.setattr(cli, "keep_compiled_programs", lambda: None)
    assert cli.main(["inspect", REPO]) == 0
    assert "[64, 128]  4 bits" in capsys.readouterr().out
    assert hub.downloads == ["config.json"]


def test_inspect_sees_that_a_remote_file_is_truncated(hub, tmp_path):
    path = write_gptq(tmp_path / "repo") / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-8])
    hub.publish(REPO, path.parent)
    with Reader(REPO).open(headers_only=True) as contents:
        assert "model.safetensors is truncated" in contents.damage


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("times", [1, 2])
def test_every_request_is_retried_after_a_temporary_error(hub, tmp_path, status, times):
    hub.publish(REPO, write_sharded(tmp_path / "repo", gptq_tensors(weight()), GPTQ))
    hub.fail_with, hub.fail_times = status, times
    with Reader(REPO).open(headers_only=True) as contents:
        assert list(contents.entries) == [NAME]
    hub.failed.clear()
    assert_exact(jquant.load(REPO)[NAME], weight())
    assert {method for method, _ in hub.failed} == {"GET", "HEAD"}


def test_one_error_does_not_bring_back_an_older_commit(hub, tmp_path):
    hub.publish(REPO, write_gptq(tmp_path / "a"))
    jquant.load(REPO)
    hub.publish(REPO, write_gptq(tmp_path / "b", weight(seed=1)))
    hub.fail_with, hub.fail_times = 429, 1
    assert_exact(jquant.load(REPO)[NAME], weight(seed=1))


def test_a_repository_of_gguf_files(hub, tmp_path):
    hub.publish(REPO, put(tmp_path / "repo", {"Q4_K_M/model.gguf": b"GGUF", "config.json": b"{}"}))
    with pytest.raises(ValueError, match=r"Q4_K_M/model\.gguf: GGUF is not supported"):
        jquant.load(REPO)
    assert not hub.downloads


def test_checking_an_output_downloads_no_weights_and_guards_the_download_cache(hub, tmp_path):
    hub.publish(REPO, write_gptq(tmp_path / "repo"))
    with pytest.raises(ValueError, match=r"vocab\.txt"):
        check_output(REPO, put(tmp_path / "project", {"vocab.txt": b"mine"}), "gptq")
    assert hub.downloads == ["config.json"]
    with pytest.raises(ValueError, match="would be lost"):
        check_output(REPO, Reader(REPO).source.fetch("config.json").parent, "gptq")
