"""`LanguageModel` runs what the formats load. The logits are transformers', in float32."""

import jax
import numpy as np
from safetensors.numpy import load_file

import jquant
from tests.support import goldens
from tests.support.checkpoints import DATA


def test_gptqmodels_quantized_embedding():
    folder = DATA / "gptqmodel_embedding"
    expected = load_file(folder / "expected.safetensors")
    model = jquant.LanguageModel.from_pretrained(folder, dtype="float32")
    np.testing.assert_allclose(model(expected["input_ids"]), expected["logits"], atol=1e-3)


def test_scales_for_activations_and_the_kv_cache_are_left_out():
    plain = jquant.load(goldens.FOLDER / "ct_llama3_4bit_g128_bf16_tied")
    parts = "k_scale", "v_scale", "k_zero_point", "k_proj.output_scale", "k_proj.input_scale"
    scales = {f"model.layers.0.self_attn.{part}": np.ones(1, np.float32) for part in parts}
    models = [
        jquant.LanguageModel.from_pretrained(jquant.Checkpoint({**plain, **more}, plain.config))
        for more in ({}, scales)
    ]
    assert jax.tree.all(jax.tree.map(np.array_equal, *models))
