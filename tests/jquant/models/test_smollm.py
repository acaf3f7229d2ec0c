import pytest

import jquant

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load(**options):
    try:
        return jquant.LanguageModel.from_pretrained(MODEL, **options)
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be downloaded: {error}")


def test_4_bit_greedy_output_names_paris():
    model = load(bits=4)
    tokens = list(model.stream("What is the capital of France?", max_new_tokens=64))
    assert "Paris" in "".join(token.text for token in tokens)
    assert tokens[-1].finish == "stop"
