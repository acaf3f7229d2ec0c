import re

import numpy as np
import pytest

import jquant
from jquant import cli
from jquant.checkpoint.tensor_file import Tensor
from jquant.cli import convert, inspect
from tests.support.checkpoints import (
    AWQ,
    GPTQ,
    MARLIN,
    NAME,
    NORM,
    assert_exact,
    assert_same_tensors,
    awq_tensors,
    ct_settings,
    ct_tensors,
    gptq_tensors,
    marlin_tensors,
    put,
    read_tensors,
    snapshot,
    weight,
    write,
    write_gptq,
)
from tests.support.float_checkpoints import DIALECTS


def run(command, *arguments):
    """Runs a command without `cli.main`, which would turn its errors into messages."""
    name = command.__name__.rpartition(".")[2]
    command.run(cli._build_parser().parse_args([name, *map(str, arguments)]))


def table(capsys):
    """What was printed, as cells by the first of each line."""
    lines = [re.split(r"  +", line) for line in capsys.readouterr().out.splitlines()]
    return {cells[0]: cells[1:] for cells in lines}


def test_convert(tmp_path, capsys):
    (write_gptq(tmp_path / "in") / "tokenizer.json").write_text("{}")
    run(convert, tmp_path / "in", tmp_path / "out", "--format", "AWQ")
    assert capsys.readouterr().out == f"{tmp_path / 'out'}\n"
    assert_same_tensors(read_tensors(tmp_path / "out"), awq_tensors(weight()) | NORM)
    assert (tmp_path / "out" / "tokenizer.json").read_text() == "{}"
    with pytest.raises(ValueError, match="does not fit the marlin format"):
        run(convert, tmp_path / "in", tmp_path / "out", "--format", "marlin")
    assert_exact(jquant.load(tmp_path / "out")[NAME], weight())


def test_convert_checks_the_destination_first(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError):
        run(convert, tmp_path / "absent", tmp_path / "file", "--format", "gptq")


def test_inspect_lists_each_layer_and_the_cache_entry(tmp_path, capsys):
    tensors = gptq_tensors(weight(), "layers.10") | NORM
    tensors |= gptq_tensors(weight(bits=8, group_size=None), "layers.2")
    write(tmp_path, tensors, GPTQ | {"desc_act": True})
    run(inspect, tmp_path)
    rows = table(capsys)
    assert list(rows)[-3:] == ["layers.2.weight", "layers.10.weight", "model.norm.weight"]
    assert rows["layers.10.weight"] == ["[64, 128]", "4 bits", "32, act-order", "5.25 kB"]
    assert rows["layers.2.weight"] == ["[64, 128]", "8 bits", "whole row", "8.90 kB"]
    assert rows["model.norm.weight"] == ["[8]", "float16", "16 B"]
    assert rows["cache"] == [f"{jquant.cache_path(tmp_path)} (not written yet)"]
    jquant.load(tmp_path)
    run(inspect, tmp_path)
    assert table(capsys)["cache"][0].endswith(" kB)")


def test_inspect_reads_no_data_in_any_format(tmp_path, capsys, monkeypatch):
    w = weight(256, 256, group_size=128, symmetric=True)
    write(tmp_path / "gptq", gptq_tensors(w), GPTQ | {"group_size": 128})
    write(tmp_path / "awq", awq_tensors(w), AWQ | {"group_size": 128})
    write(tmp_path / "marlin", marlin_tensors(w), MARLIN)
    jquant.save({NAME: w.pack()}, tmp_path / "jquant")
    write(tmp_path / "compressed-tensors", ct_tensors(weight(256, 256)), ct_settings())
    write(tmp_path / "dense", {NAME: np.zeros((256, 256), np.float16)})
    monkeypatch.delattr(Tensor, "read")
    for folder in tmp_path.iterdir():
        run(inspect, folder)
        rows = table(capsys)
        assert rows["format"] == [folder.name]
        assert rows[NAME][:2] == ["[256, 256]", "float16" if folder.name == "dense" else "4 bits"]


@pytest.mark.parametrize(
    ("dialect", "format", "cells"),
    [
        ("fp8 short blocks", "fp8", ["fp8", "24 x 48"]),
        ("ct tensor", "compressed-tensors", ["fp8", "whole tensor"]),
        ("ct int8 channel", "compressed-tensors", ["8 bits", "whole row"]),
        ("modelopt w4a16", "modelopt", ["nvfp4", "16"]),
        ("nf4", "bitsandbytes", ["nf4", "64"]),
    ],
)
def test_inspect_names_the_encoding_before_and_after_convert(
    tmp_path, capsys, dialect, format, cells
):
    run(inspect, DIALECTS[dialect].write(tmp_path))
    rows = table(capsys)
    assert (rows["format"], rows[NAME][:3]) == ([format], ["[64, 128]", *cells])
    run(convert, tmp_path, tmp_path, "--format", "jquant")
    run(inspect, tmp_path)
    rows = table(capsys)
    assert (rows["format"], rows[NAME][:2]) == (["jquant"], ["[64, 128]", cells[0]])


def test_inspect_warns_of_a_truncated_file(tmp_path, capsys):
    path = write_gptq(tmp_path) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.warns(jquant.CheckpointWarning, match="truncated"):
        run(inspect, tmp_path)
    assert NAME in table(capsys)


def test_convert_keeps_64_bit_tensors_and_every_companion_file(tmp_path):
    wide = {"pi": np.array([np.pi, 1e300]), "ids": np.array([1, 2**40]), "u": np.uint64([2**63])}
    names = "added_tokens.json", "special_tokens_map.json", "additional_chat_templates/é 1.jinja"
    files = {name: name.encode() for name in names}
    source = put(write(tmp_path / "in", gptq_tensors(weight()) | wide, GPTQ), files)
    for out in tmp_path / "out", source:
        run(convert, source, out, "--format", "awq")
        assert_same_tensors(read_tensors(out), awq_tensors(weight()) | wide)
        assert files.items() <= snapshot(out).items()


def test_convert_refuses_to_change_what_links_point_to(tmp_path):
    before = snapshot(out := write_gptq(tmp_path / "out"))
    links = put(tmp_path / "links", {"quantize_config.json": GPTQ})
    (links / "model.safetensors").symlink_to(out / "model.safetensors")
    with pytest.raises(ValueError, match="would be lost"):
        run(convert, links, out, "--format", "gptq_v2")
    assert snapshot(out) == before


@pytest.mark.parametrize(
    ("options", "format", "advised"),
    [  # By the checks in vLLM 0.36 and GPTQModel 7.7.
        ({}, "gptq", ["compressed-tensors", "awq", "gptq_v2"]),
        ({}, "gptq_v2", ["compressed-tensors", "awq"]),
        ({"symmetric": True, "bits": 2}, "gptq", ["compressed-tensors"]),
        ({"symmetric": True}, "gptq", []),
        ({}, "compressed-tensors", []),
    ],
)
def test_convert_names_a_format_that_other_tools_take(tmp_path, capsys, options, format, advised):
    jquant.save({NAME: weight(**options).pack()}, tmp_path)
    run(convert, tmp_path, tmp_path, "--format", format)
    assert re.findall(r"--format ([\w-]+)", capsys.readouterr().err) == advised


def test_text_from_a_file_reaches_the_terminal_escaped(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(cli, "keep_compiled_programs", lambda: None)
    evil = "a\x1b[2J\x9b\r\n\u202e"
    tensors = gptq_tensors(weight(), evil) | {f"{evil}.bias": np.zeros(1)}
    write(tmp_path / "0", tensors, GPTQ, file=f"{evil}.safetensors", config={"model_type": evil})
    write(tmp_path / "1", tensors, AWQ)
    write(tmp_path / "2", NORM, ct_settings(sparsity_config={"format": evil}))
    put(tmp_path / "3", {f"{evil}.bin": b""})
    put(tmp_path / "4", {f"{evil}.safetensors": b""})
    for case in range(5):
        assert cli.main(["inspect", str(tmp_path / str(case))]) == (case > 0)
        shown = "".join(capsys.readouterr())
        assert r"a\x1b[2" in shown and r"\r\n" in shown and shown.replace("\n", "").isprintable()
        if case > 0:
            with pytest.raises(ValueError) as error:
                jquant.load(tmp_path / str(case))
            assert str(error.value).isprintable()
