"""transformers reads what jquant writes. Needs torch, transformers and compressed-tensors."""

import jax.numpy as jnp
import numpy as np
import pytest

import jquant
from tests.support import goldens
from tests.support.reference_model import relative_error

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


@pytest.mark.parametrize(
    ("name", "embedding_bits"),
    [
        ("fp8_block_qwen3", None),
        ("fp8_block_qwen3", 4),  # Its head is tied.
        ("modelopt_fp8_qwen3", None),
        ("modelopt_nvfp4_llama", 8),
        ("ct_mxfp4_llama", None),
    ],
)
def test_transformers_gives_the_same_logits_from_our_floats(tmp_path, name, embedding_bits):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("compressed_tensors")
    folder, options = goldens.FLOATS / name, {"dtype": "float32", "embedding_bits": embedding_bits}
    model, ids = (
        jquant.LanguageModel.from_pretrained(folder, **options),
        goldens.expected(folder)[0],
    )
    model.save_pretrained(tmp_path, format="compressed-tensors")

    # transformers runs FP4 only in bfloat16, for which this is 8 times the unit roundoff.
    dtype, tolerance = (torch.bfloat16, 2.0**-5) if "fp4" in name else (torch.float32, 1e-4)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype)
    with torch.no_grad():
        got = theirs(torch.tensor(ids).long()).logits.float().numpy()
    assert relative_error(got, model(ids)) < tolerance


@pytest.mark.parametrize(
    ("name", "format"),
    [("floats/mxfp4_gpt_oss", "mxfp4"), ("architectures/gemma3_ct_4bit", "compressed-tensors")],
)
def test_transformers_opens_our_stacks_and_wrappers(tmp_path, name, format):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("compressed_tensors")
    checkpoint = jquant.load(folder := goldens.FOLDER.parent / name)
    jquant.save(checkpoint, tmp_path, format=format)

    ids, want = goldens.expected(folder)
    kind = getattr(transformers, checkpoint.config["architectures"][0])
    theirs = kind.from_pretrained(tmp_path, dtype=torch.float32, attn_implementation="eager")
    # MXFP4 experts arrive in bfloat16, and transformers' own `float` refuses a quantized model.
    torch.nn.Module.float(theirs)
    with torch.no_grad():
        got = theirs(torch.tensor(ids).long()).logits.numpy()
    assert relative_error(got, want) < 1e-4
