import functools

import huggingface_hub
import pytest

import jquant

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@functools.cache
def download():
    """Skips if huggingface_hub itself cannot get the model, so that no error of ours is hidden."""
    try:
        huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.safetensors", "config.json"])
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be downloaded: {error}")


def load(**options):
    download()
    return jquant.LanguageModel.from_pretrained(MODEL, **options)


@pytest.mark.slow
def test_4_bit_greedy_output_names_paris():
    model = load(bits=4)
    tokens = list(model.stream("What is the capital of France?", max_new_tokens=64))
    assert "Paris" in "".join(token.text for token in tokens)
    assert tokens[-1].finish == "stop"
