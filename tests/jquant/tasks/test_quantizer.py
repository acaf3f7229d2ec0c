"""Whole models, from Python and the command line. They share one shape, to share programs."""

import json
import re

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import jquant
from jquant import cli
from jquant.tasks.windows import calibration_windows
from tests.support import reference_model, tiny

CONFIG = tiny.config("qwen2", max_position_embeddings=64)
FILES = tiny.tokenizer_files()
IDS, HELD_OUT = tiny.token_ids(16, 64), tiny.token_ids(2, 64, seed=2)
TEXT = "".join(map(chr, np.random.default_rng(0).integers(33, 127, 16 * 63 - 10)))


@pytest.fixture(scope="module")
def dense():
    return tiny.model(CONFIG, files=FILES)


@pytest.fixture(scope="module")
def calibrated(dense):
    reports = []
    return jquant.quantize_model(dense, IDS, on_block=reports.append), reports


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tiny.write(tmp_path_factory.mktemp("dense"), CONFIG, files=FILES)
    (folder / "text.txt").write_text(TEXT)
    return folder


@pytest.fixture
def run(capsys, monkeypatch):
    monkeypatch.setattr(cli, "keep_compiled_programs", lambda: None)  # It lasts for the process.
    return lambda *arguments: (cli.main(list(map(str, arguments))), *capsys.readouterr())


def log_probs(model, rows):
    """Of the next token, for each token but a row's last, by the float64 decoder."""
    weights = tiny.dense_weights(model)
    logits = [reference_model.logits(CONFIG, weights, row)[:-1] for row in rows]
    return scipy.special.log_softmax(np.concatenate(logits), axis=1)


def divergence(model, other, rows=HELD_OUT):
    own, wanted = log_probs(model, rows), log_probs(other, rows)
    return (np.exp(wanted) * (wanted - own)).sum(axis=1).mean()


def assert_same_weights(model, other):
    np.testing.assert_equal(
        *(
            {name: np.float32(w) for name, w in tiny.dense_weights(m).items()}
            for m in (model, other)
        )
    )


def test_gptq_is_closer_to_the_dense_model_than_rounding(dense, calibrated):
    rounded = tiny.model(CONFIG, bits=4)
    assert divergence(calibrated[0], dense) < 0.8 * divergence(rounded, dense)


@pytest.mark.parametrize("damping", [0, 0.01])
def test_too_little_damping_for_the_text_does_no_harm(dense, damping):
    with pytest.warns(UserWarning, match="only 32 tokens"):
        model = jquant.quantize_model(dense, [IDS[0, :32]], damping=damping)
    assert divergence(model, dense) < 1.2 * divergence(tiny.model(CONFIG, bits=4), dense)


def test_only_the_linear_layers_change_and_each_is_reported(dense, calibrated):
    model, reports = calibrated
    before = dense.to_checkpoint()
    for name, tensor in model.to_checkpoint().items():
        if name.endswith("proj.weight"):
            assert (tensor.bits, tensor.group_size, tensor.to_codes().g_idx) == (4, 64, None)
        else:
            np.testing.assert_array_equal(tensor, before[name], strict=True)
    assert [(report.block, len(report.layer_errors)) for report in reports] == [(0, 7), (1, 7)]
    assert all(0.01 < error < 0.15 for r in reports for error in r.layer_errors.values())
    assert all(0.01 < report.output_error < 0.15 for report in reports)


def test_padding_plays_no_part():
    rows, changed = [*IDS[1:] | 1, IDS[0, :9] | 1], tiny.weights(CONFIG)
    changed["model.embed_tokens.weight"][0] *= -3  # The token that pads, and is not in the rows.
    a, b = (jquant.quantize_model(tiny.model(CONFIG, w), rows) for w in (None, changed))
    name = "model.layers.1.mlp.down_proj.weight"
    np.testing.assert_array_equal(*(tiny.dense_weights(model)[name] for model in (a, b)))


def test_too_little_text_warns_and_does_no_harm(dense):
    with pytest.warns(UserWarning, match="only 79 tokens"):
        model = jquant.quantize_model(dense, [IDS[0], *IDS[1:, :1]])
    assert divergence(model, dense) < 1.1 * divergence(tiny.model(CONFIG, bits=4), dense)


def test_a_tied_table_is_rounded_once_if_asked():
    model = tiny.model(CONFIG | {"tie_word_embeddings": True})
    decoder = jquant.quantize_model(model, IDS, embedding_bits=8).decoder
    assert (decoder.embedding.bits, decoder.head) == (8, None)


@pytest.mark.parametrize(
    ("tensor", "message"),
    [("mlp.up_proj", "up_proj holds NaN"), ("input_layernorm", "q_proj gets NaN")],
)
def test_nan_is_traced_to_its_layer(tensor, message):
    weights = tiny.weights(CONFIG)
    weights[f"model.layers.1.{tensor}.weight"][3] = np.nan
    with pytest.raises(ValueError, match=rf"model\.layers\.1\.\w+\.{message}"):
        jquant.quantize_model(tiny.model(CONFIG, weights), IDS)


def test_bad_arguments_are_named(dense, calibrated, folder):
    for arguments, message in [
        ({"calibration": ""}, "text is empty"),
        ({"calibration": [[1, 999]]}, "999, outside the vocabulary"),
        ({"calibration": str(folder / "text.txt")}, "pass a pathlib.Path"),
        ({"calibration": {"text": "a"}}, "got dict"),
        ({"window": 65}, "context limit of 64"),
        ({"samples": 0}, "samples must"),
        ({"model": calibrated[0]}, "already quantized"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            jquant.quantize_model(**{"model": dense} | arguments)


def test_windows_start_with_bos_and_keep_every_token(dense):
    windows = calibration_windows(dense, TEXT, None, None, 0)
    assert (windows.ids[:, 0] == tiny.BOS).all()
    assert windows.ids[:, 1:][windows.mask[:, 1:]].tolist() == list(TEXT.encode())


@pytest.mark.parametrize("repeats", [70, 7000])
def test_samples_come_from_all_over_a_long_text(dense, repeats):
    text = "".join(letter * repeats for letter in "abcd")
    windows = calibration_windows(dense, text, 4, 8, 0)
    assert windows.ids[:, -1].tolist() == list(b"abcd") and windows.mask.all()


def test_evaluate_matches_float64(dense, calibrated):
    model, ids = calibrated[0], [tiny.BOS, *TEXT[:149].encode()]
    rows = [ids[:64], ids[64:128], ids[128:]]
    own, other = log_probs(model, rows), log_probs(dense, rows)
    targets = np.arange(147), np.concatenate([row[1:] for row in rows])
    expected = (
        147,
        np.exp(-own[targets].mean()),
        np.exp(-other[targets].mean()),
        divergence(model, dense, rows),
        (own.argmax(axis=1) == other.argmax(axis=1)).mean(),
    )
    np.testing.assert_allclose(jquant.evaluate(model, TEXT[:149], against=dense), expected, 1e-4)
    alone = jquant.evaluate(model, TEXT, max_tokens=150)
    np.testing.assert_allclose(alone[:2], expected[:2], 1e-4)
    assert alone[2:] == (None, None, None)
    assert jquant.evaluate(model, rows) == alone


def test_evaluate_refuses_what_has_no_meaning(dense):
    with pytest.raises(ValueError, match="too short"):
        jquant.evaluate(dense, [5])
    with pytest.raises(ValueError, match="vocabularies differ"):
        jquant.evaluate(dense, IDS, against=tiny.model(CONFIG | {"vocab_size": 300}))
    broken = tiny.weights(CONFIG) | {"model.norm.weight": np.full(64, np.nan, np.float16)}
    with pytest.raises(ValueError, match="compare against gave NaN"):
        jquant.evaluate(dense, HELD_OUT, against=tiny.model(CONFIG, broken))


def test_the_commands_give_what_python_gives(run, folder, tmp_path, dense):
    status, out, err = run("quantize", folder, tmp_path, "--calibration", folder / "text.txt")
    assert (status, out) == (0, f"{tmp_path}\n")
    assert re.search(r"block 2/2 +q +\d+\.\d% .* down +\d+\.\d% +\| output", err)
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert (settings["checkpoint_format"], settings["desc_act"]) == ("gptq", False)
    model = jquant.LanguageModel.from_pretrained(tmp_path, dtype="float32")
    assert_same_weights(model, jquant.quantize_model(dense, folder / "text.txt"))

    command = "evaluate", tmp_path, "--text", folder / "text.txt", "--against", folder
    expected = jquant.evaluate(model, TEXT, against=dense)
    assert json.loads(run(*command, "--dtype", "float32", "--json")[1]) == expected._asdict()
    assert f"perplexity: {expected.perplexity:.4f}\n" in run(*command, "--dtype", "float32")[1]


def test_with_no_file_the_model_writes_its_own_text(run, folder, tmp_path, dense):
    status, _, err = run("quantize", folder, tmp_path, "--method", "gptq", "--samples", 16)
    assert status == 0 and "1,024 tokens in 16 windows" in err
    model = jquant.LanguageModel.from_pretrained(tmp_path, dtype="float32")
    assert divergence(model, dense) < 0.8 * divergence(tiny.model(CONFIG, bits=4), dense)


def test_rounding_is_the_default_and_is_that_of_loading(run, folder, tmp_path):
    status, _, err = run("quantize", folder, tmp_path)
    assert status == 0
    assert "For vLLM, use `jquant convert` with `--format compressed-tensors`" in err
    model = jquant.LanguageModel.from_pretrained(tmp_path, dtype="float32")
    assert_same_weights(model, tiny.model(CONFIG, bits=4))


def test_bfloat16_rows_of_zeros_fit_a_float16_format(run, tmp_path):
    square = tiny.config(intermediate_size=64, num_key_value_heads=4, torch_dtype="bfloat16")
    weights = {name: w.astype(jnp.bfloat16) for name, w in tiny.weights(square).items()}
    name = "model.layers.0.mlp.up_proj.weight"
    weights[name][0] = 0
    source = tiny.write(tmp_path / "dense", square, weights)
    assert run("quantize", source, tmp_path / "out", "--symmetric")[0] == 0
    codes, _, zeros, _ = jquant.load(tmp_path / "out")[name].to_codes()
    assert (np.asarray(zeros) == 8).all() and (np.asarray(codes)[0] == 8).all()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--method rtn --calibration a.txt", "--calibration has no effect"),
        ("--calibration absent.txt", "no file absent.txt"),
        ("--method gptq --format marlin", "marlin format, which needs symmetric"),
        ("--method gptq --damping -1", "damping must"),
        ("--method gptq --window 99", "context limit"),
    ],
)
def test_mistakes_are_refused_before_calibrating(run, folder, tmp_path, flags, message):
    status, out, err = run("quantize", folder, tmp_path / "out", *flags.split())
    assert (status, out) == (1, "") and message in err and "Calibrating" not in err
    assert not (tmp_path / "out").exists()


def test_the_dense_model_is_never_overwritten(run, folder):
    for source in folder, folder / "model.safetensors":
        assert "would be lost" in run("quantize", source, folder)[2]
    assert "quantization_config" not in (folder / "config.json").read_text()


def test_a_folder_that_the_source_links_into_is_refused(run, folder, tmp_path):
    for file in folder.iterdir():
        (tmp_path / file.name).symlink_to(file)
    status, _, err = run("quantize", tmp_path, folder)
    assert status == 1 and "would be lost" in err
    assert "quantization_config" not in (folder / "config.json").read_text()


def test_a_projects_own_files_are_not_overwritten(run, folder, tmp_path):
    own = {"config.json": '{"port": 80}', "vocab.txt": "words"}
    for name, text in own.items():
        (tmp_path / name).write_text(text)
    status, _, err = run("quantize", folder, tmp_path)
    assert status == 1 and "config.json" in err
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == own
