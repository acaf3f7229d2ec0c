import json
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
from jquant.generation import answers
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
    options |= {"repetition_penalty": 1.5, "presence_penalty": -2.0, "frequency_penalty": 0.5}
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
        (["--repetition-penalty=0"], "repetition_penalty"),
        (["--out=results.jsonl"], "--out goes with --prompts"),
        (["--prompts=prompts.jsonl"], "not allowed with"),
        (["--prompt="], "empty"),
        (["--prompt", "long " * 50], "context limit"),
    ],
)
def test_a_wrong_flag_is_one_line(run, folder, flags, message):
    assert_one_error(run("generate", folder, "--prompt=Hi", *flags), message)


REQUESTS = [
    "Hi",
    {"id": "é", "messages": [{"role": "user", "content": "Ho"}], "max_new_tokens": 2},
    [1, 2, 3],
    {"prompt": "Hi", "seed": 2**63, "stop": [], "temperature": 5},
]


@pytest.fixture
def run_file(run, folder, tmp_path):
    """Runs on prompts.jsonl, saved as Windows would, with the results in out.jsonl."""

    def run_file(*flags, requests=REQUESTS):
        text = "".join(json.dumps(request, ensure_ascii=False) + "\r\n\r\n" for request in requests)
        (tmp_path / "prompts.jsonl").write_bytes(text.encode("utf-8-sig"))
        files = "--prompts", tmp_path / "prompts.jsonl", "--out", tmp_path / "out.jsonl"
        options = "--max-new-tokens=4", "--temperature=2", "--seed=5", "--max-batch=4"
        return run("generate", folder, *files, *options, "--dtype=float32", *flags)

    return run_file


def results(path):
    lines = map(json.loads, path.read_text().splitlines())
    return sorted(lines, key=lambda line: (line["index"], line["sample"]))


def test_a_file_of_prompts_gives_what_complete_does(run_file, folder, tmp_path):
    assert run_file("--samples=2")[:2] == (0, "")
    model = jquant.LanguageModel.from_pretrained(folder, dtype="float32")
    options = {"n": 2, "temperature": 2, "seed": 5, "max_batch": 4}
    expected = model.complete(["Hi", "Ho", [1, 2, 3]], max_new_tokens=[4, 2, 4], **options)
    expected.append(model.complete("Hi", n=2, max_new_tokens=4, seed=2**63, stop=[], temperature=5))
    found = results(tmp_path / "out.jsonl")
    assert [line.get("id") for line in found] == [None] * 2 + ["é"] * 2 + [None] * 4
    for line in found:
        sample = expected[line["index"]][line["sample"]]
        assert (line["text"], line["ids"], line["finish"]) == sample[:3]
        assert line["model_logprobs"] == pytest.approx(sample.model_logprobs, abs=1e-4)


def test_an_interrupted_run_loses_nothing_and_goes_on(run_file, tmp_path, monkeypatch):
    out, add = tmp_path / "out.jsonl", answers.Answer.add

    def add_until_there_is_a_result(*args):
        if out.read_bytes():
            raise KeyboardInterrupt
        return add(*args)

    with monkeypatch.context() as patch:
        patch.setattr(answers.Answer, "add", add_until_there_is_a_result)
        assert run_file()[0] == 130
    first = out.read_bytes()
    assert len(results(out)) == 1
    out.unlink()
    run_file()
    whole = [line["ids"] for line in results(out)]
    for left in first, first[:-1], first + first[:5], first + first[:-9]:  # As a crash leaves it.
        out.write_bytes(left)
        status, _, err = run_file()
        assert status == 0 and "has 1 of 4 results" in err
        assert out.read_bytes().startswith(first)
        assert [line["ids"] for line in results(out)] == whole
    done = out.read_bytes()
    assert "Loaded" not in run_file()[2]
    assert_one_error(run_file("--seed=6"), "not a result of these prompts with these flags")
    assert_one_error(run_file(requests=REQUESTS[::-1]), "give another --out")
    assert out.read_bytes() == done


@pytest.mark.parametrize("content", [b"notes", b'{"index": 0}\n', b'{"index": 0, "a', b"\xff\0\n"])
def test_another_file_is_never_written_to(run_file, tmp_path, content):
    (tmp_path / "out.jsonl").write_bytes(content)
    assert_one_error(run_file(), "out.jsonl exists, and its line 1")
    assert (tmp_path / "out.jsonl").read_bytes() == content


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"text": "Hi"}, 'line 3: expected text, a list, or an object with either "prompt"'),
        (7, "line 3: expected text"),
        ("", "Prompt 1 is empty"),
        ({"prompt": "a", "top_p": 2}, "Prompt 1: top_p"),
        ({"prompt": "a", "top_p": [1]}, "Prompt 1: top_p"),
        ({"prompt": "a", "seed": "x"}, "Prompt 1: seed"),
    ],
)
def test_a_bad_line_is_named_before_any_work(run_file, tmp_path, bad, message):
    assert_one_error(run_file(requests=["Hi", bad]), message)
    assert not any(path.read_bytes() for path in tmp_path.glob("out.jsonl"))


def test_results_go_to_stdout_and_unread_fields_are_named(run, folder, tmp_path):
    (path := tmp_path / "prompts.jsonl").write_text('{"prompt": "Hi", "max_tokens": 1}')
    status, out, err = run("generate", folder, "--prompts", path, "--max-new-tokens=2")
    assert (status, len(json.loads(out)["ids"])) == (0, 2)
    assert "are not read: max_tokens." in err
    path.write_text("Hello\n")
    assert_one_error(run("generate", folder, "--prompts", path), "put text in double quotes")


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
