import numpy as np
import pytest

from jquant.models.families import read_spec
from tests.pallas_kernels.conftest import interpreted_without_races
from tests.support import goldens, tiny
from tests.support.machine_code import lower_for_cuda
from tests.support.reference_model import relative_error


@pytest.mark.slow
def test_padding_anywhere_changes_no_state():
    model = goldens.model("qwen3_5_ct_4bit")
    ids, expected = goldens.expected(goldens.family("qwen3_5_ct_4bit"))
    rng, cache, read = np.random.default_rng(0), model.init_cache(2, 40), np.zeros((2, 1), int)
    for share in 0.5, 0, 0.2, 0.9:
        mask = rng.random((2, 10)) < share
        places = read + mask.cumsum(axis=1) - mask
        chunk = np.where(mask, np.take_along_axis(ids, places, 1), 3)
        logits, cache = model.decode(chunk, cache, attention_mask=mask)
        wanted = np.take_along_axis(expected, places[..., None], 1)
        np.testing.assert_allclose(np.asarray(logits)[mask], wanted[mask], atol=5e-4)
        read += mask.sum(axis=1, keepdims=True)


def one_delta_net(**options):
    """A model with dense weights, so that its only kernel is the delta net's."""
    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    config = tiny.config("qwen3_5_text", num_hidden_layers=1, **heads)
    rng, table = np.random.default_rng(0), read_spec(config).tensors()
    tensors = {name: rng.normal(0, 0.3, row.shape).astype("f4") for name, row in table.items()}
    return tiny.model(config, tensors, **options)


@pytest.mark.kernel
def test_a_models_steps_on_the_kernel_continue_its_prompt(capfd):
    model, ids = one_delta_net(implementation="mosaic_gpu"), tiny.token_ids(1, 6)
    whole, (_, cache) = model(ids), model.decode(ids[:, :4], model.init_cache(1, 8))
    assert "delta_net_step_mosaic_gpu" in lower_for_cuda(
        type(model).decode, model, ids[:, :1], cache
    )
    with interpreted_without_races(capfd):
        for t in 4, 5:
            logits, cache = model.decode(ids[:, t : t + 1], cache)
            assert relative_error(logits[:, 0], whole[:, t]) < 1e-5
