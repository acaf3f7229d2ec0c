import os
import pathlib
import re
import subprocess
import sys
import tomllib

import huggingface_hub.constants
import pytest

import jquant
from jquant import cli
from tests.support import reference_model, tiny

CONFIG = tiny.config("mistral", sliding_window=6)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    files = tiny.tokenizer_files(chat_template=tiny.TEMPLATE)
    return tiny.write(tmp_path_factory.mktemp("model"), CONFIG, files=files)


@pytest.fixture
def run(capsys, monkeypatch):
    monkeypatch.setattr(cli, "keep_compiled_programs", lambda: None)  # It lasts for the process.
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_PROGRESS_BARS", True)

    def run(*arguments):
        try:
            status = cli.main([str(argument) for argument in arguments])
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run


def test_the_module_prints_text_and_speed_and_keeps_its_programs(folder, tmp_path):
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "PYTHONIOENCODING": "utf-8"}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    arguments = ["generate", folder, "--prompt=Hi", "--max-new-tokens=8", "--dtype=float32"]
    result = subprocess.run(
        [sys.executable, "-m", "jquant", *arguments],
        env=environment,
        cwd=pathlib.Path(jquant.__file__).parents[1],
        capture_output=True,
    )
    assert result.returncode == 0, result.stderr
    ids = reference_model.greedy(
        CONFIG, tiny.weights(CONFIG), [tiny.BOS, *b"[user]Hi[assistant]"], 8
    )
    assert (
        result.stdout.decode() == bytes(i for i in ids if i < 256).decode(errors="replace") + "\n"
    )
    assert re.search(rb"8 tokens, [\d.]+ tokens/s", result.stderr)
    assert any((tmp_path / "jquant" / "compiled").iterdir())


def test_every_flag_reaches_the_model(run, folder):
    loading = {"bits": 4, "embedding_bits": 8, "group_size": 32, "implementation": "xla"}
    loading["dtype"] = "float32"
    options = {"temperature": 3.0, "top_k": 30, "top_p": 0.9, "min_p": 0.2, "seed": 2**40}
    options["max_new_tokens"] = 20
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in (loading | options).items()]
    status, out, _ = run("generate", folder, "--prompt=Hi", "--no-chat", *flags)
    model = jquant.LanguageModel.from_pretrained(folder, **loading)
    text = model.generate("Hi", chat=False, **options)
    assert (status, out) == (0, text + "\n")
    _, out, _ = run("generate", folder, "--prompt=Hi", "--no-chat", f"--stop={text[-2:]}", *flags)
    assert out == text[: text.index(text[-2:])] + "\n"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--bits=5"], "--bits"),
        (["--bits=4", "--group-size=0"], "--group-size"),
        (["--dtype=int8"], "--dtype"),
        (["--top-p=1.5"], "top_p"),
        (["--temperature=nan"], "temperature"),
        (["--top-k=many"], "--top-k"),
        (["--max-new-tokens=-1"], "max_new_tokens"),
        ([f"--seed={2**70}"], "seed"),
        (["--beams=4"], "--beams"),
        (["--prompt="], "empty"),
        (["--prompt", "long " * 50], "context limit"),
    ],
)
def test_a_wrong_flag_is_one_line(run, folder, flags, message):
    assert_one_error(run("generate", folder, "--prompt=Hi", *flags), message)


def test_a_wrong_model_is_one_line(run, tmp_path):
    wrong_shape = tiny.write(tmp_path / "shape", CONFIG | {"vocab_size": 99}, tiny.weights(CONFIG))
    cases = {
        tmp_path / "absent": "absent",
        "not a/model/id": "not a/model/id",
        wrong_shape: "[99, 64]",
        tiny.write(tmp_path / "other", tiny.config("gpt2")): "gpt2",
        tiny.write(tmp_path / "mute", CONFIG): "tokenizer.json",
    }
    for model, message in cases.items():
        assert_one_error(run("generate", model, "--prompt=Hi"), message)


def test_a_wrong_file_is_one_line(run, folder, tmp_path):
    result = run("evaluate", folder, "--text", "~no-such-user/x", "--max-tokens=8")
    assert_one_error(result, "~no-such-user/x")
    assert_one_error(run("generate", "~no-such-user/x", "--prompt=Hi"), "~no-such-user/x")
    files = tiny.tokenizer_files() | {"generation_config.json": b"[" * 200_000}
    deep = tiny.write(tmp_path / "deep", CONFIG, files=files)
    assert_one_error(run("generate", deep, "--prompt=Hi"), "generation_config.json")


def test_help(run):
    assert_one_error(run(), "COMMAND")
    status, out, _ = run("--help")
    assert status == 0
    assert all(command.__name__.rpartition(".")[2] in out for command in cli.COMMANDS)
    assert "--embedding-bits" in run("generate", "--help")[1]


def assert_one_error(result, message):
    status, out, err = result
    assert status in (1, 2)
    assert out == ""
    assert err.startswith("jquant: error: ")
    assert message in err
    assert err.count("\n") == 1


def test_version(capsys):
    project = tomllib.loads((pathlib.Path(__file__).parents[3] / "pyproject.toml").read_text())
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    assert capsys.readouterr().out.startswith(f"jquant {project['project']['version']}, jax ")
