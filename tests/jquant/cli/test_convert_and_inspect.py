import argparse
import re

import numpy as np
import pytest

import jquant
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
    read_tensors,
    weight,
    write,
    write_gptq,
)


def run(command, *arguments):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    command.run(parser.parse_args([str(argument) for argument in arguments]))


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


def test_inspect_warns_of_a_truncated_file(tmp_path, capsys):
    path = write_gptq(tmp_path) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.warns(jquant.CheckpointWarning, match="truncated"):
        run(inspect, tmp_path)
    assert NAME in table(capsys)
