"""evaluate reads and tokenizes only the start of a long text. No model is run here."""

import json

import numpy as np
import pytest

import jquant
from jquant import cli
from jquant.tasks import evaluation
from jquant.text.tokenizer import Tokenizer
from tests.support import tiny

RECORDS = [f"Déjà vu, {i} times." for i in range(12_000)]
TEXT = "\n\n".join(RECORDS)


@pytest.fixture(scope="module")
def model():
    return tiny.model(tiny.config(), files=tiny.tokenizer_files())


@pytest.mark.parametrize("route", ["string", "path", "command"])
def test_only_the_start_is_read(model, route, tmp_path, monkeypatch):
    path = tmp_path / "a.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in RECORDS) + "not JSON")
    scored, lengths, encode = [], [], Tokenizer.encode

    def score(models, window):
        scored.extend(window.ids[window.mask].tolist())
        return np.zeros(1)

    monkeypatch.setattr(evaluation, "_window_sums", score)
    monkeypatch.setattr(Tokenizer, "encode", lambda t, s: lengths.append(len(s)) or encode(t, s))
    if route == "command":
        monkeypatch.setattr(cli, "keep_compiled_programs", lambda: None)
        monkeypatch.setattr(jquant.LanguageModel, "from_pretrained", lambda *_, **__: model)
        assert cli.main(["evaluate", "model", f"--text={path}", "--max-tokens=15000"]) == 0
    else:
        jquant.evaluate(model, path if route == "path" else TEXT, max_tokens=15_000)
    assert scored == [tiny.BOS, *TEXT.encode()][:15_000]
    assert max(lengths) < len(TEXT) / 3
