"""transformers reads what jquant writes. Needs torch, transformers and compressed-tensors."""

import jax.numpy as jnp
import numpy as np
import pytest

import jquant

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize("symmetric", [False, True])
def test_transformers_gives_the_same_logits_from_our_compressed_tensors(tmp_path, symmetric):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("compressed_tensors")
    dense = jquant.load(MODEL)
    quantized = {
        name: jquant.quantize(w, group_size=64, symmetric=symmetric)
        for name, w in dense.items()
        if name.endswith("_proj.weight")
    }
    checkpoint = jquant.Checkpoint({**dense, **quantized}, dense.config, dense.files)
    jquant.save(checkpoint, tmp_path, format="compressed-tensors")

    ids = transformers.AutoTokenizer.from_pretrained(tmp_path)("The capital of France is").input_ids
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    with torch.no_grad():
        got = theirs(torch.tensor([ids])).logits.numpy()
    want = jquant.LanguageModel.from_pretrained(checkpoint, dtype=jnp.float32)(np.array([ids]))
    assert np.linalg.norm(got - want) / np.linalg.norm(want) < 1e-4
