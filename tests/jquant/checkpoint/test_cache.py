import concurrent.futures
import errno
import os
import subprocess
import sys

import jax
import pytest
import safetensors.numpy

import jquant
from jquant.checkpoint import cache
from jquant.checkpoint.reader import Reader
from jquant.formats.gptq import Gptq
from tests.support.checkpoints import (
    GPTQ,
    NAME,
    NORM,
    assert_exact,
    gptq_tensors,
    weight,
    write,
    write_gptq,
    write_sharded,
    write_tensors,
)


@pytest.fixture(autouse=True)
def on_the_cpu():
    """A GPU has no repack cache."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def repacks(monkeypatch):
    """The modules that have been repacked."""
    paths, decode = [], Gptq.decode
    monkeypatch.setattr(Gptq, "decode", lambda self, m: paths.append(m.path) or decode(self, m))
    return paths


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def test_only_the_first_load_repacks(tmp_path, fresh_cache, repacks):
    w = weight(shuffled=True)
    path = jquant.cache_path(write_gptq(tmp_path, w))
    assert not path.exists()
    for _ in range(2):
        loaded = jquant.load(tmp_path)
        assert_exact(loaded[NAME], w)
        assert loaded["model.norm.weight"].tolist() == list(range(8))
    assert len(repacks) == 1
    assert files_in(fresh_cache) == [path]


def test_a_load_of_some_tensors_leaves_the_cache_right_for_all(tmp_path, repacks):
    w = weight()
    tensors = gptq_tensors(w)
    tensors |= {f"tower.{name}": tensor for name, tensor in tensors.items()}
    reader = Reader(write(tmp_path, tensors | NORM, GPTQ))
    for _ in range(2):
        assert list(reader.load(keep=lambda name: name == NAME)) == [NAME]
    assert len(repacks) == 1
    assert_exact(reader.load()[f"tower.{NAME}"], w)
    assert list(reader.load(keep=NORM.__contains__)) == list(NORM)
    assert [name for name, _ in reader.tensors(keep=NORM.__contains__)] == list(NORM)
    assert_exact(reader.load()[NAME], w)
    assert len(repacks) == 3


def test_what_is_never_cached(tmp_path, fresh_cache, monkeypatch):
    jquant.save(jquant.load(write_gptq(tmp_path / "gptq"), cache=False), tmp_path / "native")
    jquant.load(tmp_path / "native")
    jquant.load(write(tmp_path / "dense", NORM))
    monkeypatch.setenv("JQUANT_NO_CACHE", "1")
    jquant.load(tmp_path / "gptq")
    assert files_in(fresh_cache) == []


def test_cache_false_does_not_read_an_entry(tmp_path, repacks):
    jquant.load(write_gptq(tmp_path))
    jquant.load(tmp_path, cache=False)
    assert len(repacks) == 2


def test_a_file_overwritten_with_the_same_size_and_date(tmp_path, fresh_cache):
    jquant.load(write_gptq(tmp_path / "a"))
    other = write_gptq(tmp_path / "b", weight(seed=1))
    jquant.load(other)
    path = tmp_path / "a" / "model.safetensors"
    before = path.stat()
    path.write_bytes((other / "model.safetensors").read_bytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_exact(jquant.load(tmp_path / "a")[NAME], weight(seed=1))
    assert files_in(fresh_cache) == [jquant.cache_path(tmp_path / name) for name in "ab"]


def test_one_shard_overwritten(tmp_path):
    jquant.load(write_sharded(tmp_path, gptq_tensors(w := weight()), GPTQ))
    w.zeros = weight(seed=1).zeros
    second = dict(list(gptq_tensors(w).items())[1::2])
    write_tensors(tmp_path / "model-00002-of-00002.safetensors", second)
    assert_exact(jquant.load(tmp_path)[NAME], w)


def test_an_edited_config(tmp_path):
    jquant.load(write_gptq(tmp_path, w := weight(), format="gptq"))
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace('"format": "gptq"', '"format": "gptq_v2"'))
    w.zeros -= 1
    assert_exact(jquant.load(tmp_path)[NAME], w)


def test_a_file_that_changes_during_a_load_is_not_cached(tmp_path, fresh_cache, monkeypatch):
    decode = Gptq.decode

    def decode_and_overwrite(self, module):
        w = decode(self, module)
        write_gptq(tmp_path, weight(seed=1))
        return w

    monkeypatch.setattr(Gptq, "decode", decode_and_overwrite)
    jquant.load(write_gptq(tmp_path))
    assert files_in(fresh_cache) == []


def flip(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at:][1:]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data[:100],
        lambda data: flip(data, -1),
        lambda data: flip(data, len(data) // 2),
        lambda data: data[:-5120] + data[-4608:-4096] + data[-5120:-4608] + data[-4096:],
        lambda data: data[:-2000] + bytes(2000),
        lambda data: data.replace(b"[64, 128]", b"[63, 128]"),
        lambda data: safetensors.numpy.save(NORM),
    ],
)
def test_a_damaged_entry_is_rebuilt(tmp_path, repacks, damage):
    jquant.load(write_gptq(tmp_path))
    path = jquant.cache_path(tmp_path)
    path.write_bytes(damage(path.read_bytes()))
    for _ in range(2):
        assert_exact(jquant.load(tmp_path)[NAME], weight())
    assert len(repacks) == 2


def test_anothers_entry_is_not_believed(tmp_path):
    jquant.load(write_gptq(tmp_path / "a", weight(seed=1)))
    jquant.cache_path(tmp_path / "a").rename(jquant.cache_path(write_gptq(tmp_path / "b")))
    assert_exact(jquant.load(tmp_path / "b")[NAME], weight())


def test_an_older_layout_is_replaced(tmp_path, fresh_cache, monkeypatch, repacks):
    with monkeypatch.context() as patch:
        patch.setattr(cache, "LAYOUT_VERSION", 0)
        jquant.load(write_gptq(tmp_path))
    assert_exact(jquant.load(tmp_path)[NAME], weight())
    assert len(repacks) == 2
    assert files_in(fresh_cache) == [jquant.cache_path(tmp_path)]


def test_a_killed_writer_leaves_nothing_behind(tmp_path, fresh_cache):
    script = (
        "import os, sys, jquant, safetensors.numpy\n"
        "def die(tensors, path, metadata):\n"
        "    path.write_bytes(b'half')\n"
        "    os._exit(9)\n"
        "safetensors.numpy.save_file = die\n"
        "jquant.load(sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-c", script, write_gptq(tmp_path)]).returncode == 9
    assert files_in(fresh_cache) and not jquant.cache_path(tmp_path).exists()
    assert_exact(jquant.load(tmp_path)[NAME], weight())
    assert files_in(fresh_cache) == [jquant.cache_path(tmp_path)]


@pytest.mark.parametrize(
    "error",
    [
        PermissionError(errno.EROFS, "Read-only file system"),
        safetensors.SafetensorError("No space left on device"),
    ],
)
def test_a_read_only_or_full_cache_only_warns(tmp_path, fresh_cache, monkeypatch, error):
    def fail(*_):
        raise error

    write_gptq(tmp_path)
    monkeypatch.setattr(safetensors.numpy, "save_file", fail)
    with pytest.warns(jquant.CheckpointWarning, match="could not be cached"):
        assert_exact(jquant.load(tmp_path)[NAME], weight())
    assert files_in(fresh_cache) == []


def test_a_cache_folder_that_cannot_be_made_only_warns(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_ASSETS_CACHE", str(write_gptq(tmp_path) / "config.json"))
    with pytest.warns(jquant.CheckpointWarning, match="could not be cached"):
        assert_exact(jquant.load(tmp_path)[NAME], weight())


def test_two_processes_at_once(tmp_path, fresh_cache):
    script = (
        "import sys, warnings, jquant\n"
        "warnings.simplefilter('error', jquant.CheckpointWarning)\n"
        "for _ in range(40):\n"
        "    jquant.cache_path(sys.argv[1]).unlink(missing_ok=True)\n"
        "    jquant.load(sys.argv[1])"
    )
    command = [sys.executable, "-c", script, write_gptq(tmp_path)]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        other = pool.submit(subprocess.run, command, check=True)
        while not other.done():
            assert_exact(jquant.load(tmp_path)[NAME], weight())
            concurrent.futures.wait([other], timeout=0.01)
        other.result()
    assert files_in(fresh_cache) == [jquant.cache_path(tmp_path)]
