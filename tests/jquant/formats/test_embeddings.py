"""GPTQModel quantizes an embedding with the vocabulary as its inputs; jquant, as its outputs."""

import warnings

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import jquant
from tests.support.checkpoints import (
    DATA,
    GPTQ,
    NAME,
    assert_exact,
    assert_same_tensors,
    gptq_tensors,
    read_tensors,
    weight,
    write,
)

PATH = "model.embed_tokens"
TABLE = f"{PATH}.weight"
BY_GPTQMODEL = GPTQ | {"meta": {"quantizer": ["gptqmodel:7.7.0"]}}
# What jquant wrote for a model from GPTQModel before it recorded the orientation.
BY_JQUANT = BY_GPTQMODEL | {"model_file_base_name": "model"}


@pytest.mark.parametrize("format", ["jquant", "gptq", "gptq_v2", "awq", "compressed-tensors"])
def test_gptqmodels_embedding_loads_and_converts(tmp_path, format):
    folder = DATA / "gptqmodel_embedding"  # 101 tokens, which do not fill the last word.
    source = {n: t for n, t in read_tensors(folder).items() if n.startswith(PATH)}
    source |= gptq_tensors(weight())
    write(tmp_path, source, BY_GPTQMODEL, config={"vocab_size": 101})
    jquant.load(tmp_path)
    jquant.save(jquant.load(tmp_path), tmp_path, format=format)  # From the cache.
    table = jquant.load(tmp_path)[TABLE]
    if format not in ("awq", "compressed-tensors"):
        table = table.dequantize(jnp.float32)
    np.testing.assert_array_equal(table, load_file(folder / "expected.safetensors")[TABLE])
    assert_exact(jquant.load(tmp_path)[NAME], weight())
    if format == "gptq":
        assert_same_tensors(read_tensors(tmp_path), source)


@pytest.mark.parametrize(
    ("settings", "config", "transposed"),
    [
        (BY_GPTQMODEL, {}, True),
        (BY_JQUANT, {}, False),
        (GPTQ, {}, False),
        (BY_JQUANT, {"vocab_size": 128}, True),
        (GPTQ, {"text_config": {"vocab_size": 128}}, True),
        (BY_GPTQMODEL, {"vocab_size": 64}, False),
    ],
)
def test_the_config_decides_and_else_the_writer(tmp_path, settings, config, transposed):
    loaded = jquant.load(write(tmp_path, gptq_tensors(weight(), PATH), settings, config=config))
    assert_exact(loaded[TABLE].T if transposed else loaded[TABLE], weight())
    with warnings.catch_warnings(action="ignore"):
        jquant.save({TABLE: loaded[TABLE]}, tmp_path / "no config", format="gptq")
    assert jquant.load(tmp_path / "no config")[TABLE].shape == loaded[TABLE].shape
