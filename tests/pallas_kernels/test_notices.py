"""No slow path is silent, and no untested JAX."""

import pathlib
import tomllib
import types
import warnings

import jax
import numpy as np
import pytest
from packaging.requirements import Requirement

import jquant
from pallas_kernels import notices, target
from tests.support import tiny
from tests.support.machine_code import abstract_weight

ROOT = pathlib.Path(__file__).parents[2]


@pytest.fixture
def card(monkeypatch):
    """A new process that has a GPU. Setting `compute_capability` picks another."""
    card = types.SimpleNamespace(compute_capability="9.0", core_count=132)
    monkeypatch.setattr(target, "local_gpu", lambda: card)
    notices._warn_once.cache_clear()
    with jax.default_matmul_precision("tensorfloat32"):  # Unlike any that other tests trace under.
        yield card


def messages(category, f, *args):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        jax.eval_shape(f, *args)
    return [str(warning.message) for warning in caught if warning.category is category]


def test_the_cuda_extra_and_the_manual_have_the_tested_versions():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    allowed = Requirement(*extras["cuda"]).specifier
    near = ["0.10.2", "0.11.1", "0.11.2", "0.12.0", "0.12.0.1", "0.12.1", "0.12.2", "0.13.0"]
    assert tuple(allowed.filter(near)) == target.TESTED_JAX
    assert all(version in (ROOT / "docs" / "gpus.md").read_text() for version in target.TESTED_JAX)


@pytest.mark.kernel
@pytest.mark.parametrize(("version", "rows", "count"), [("0.12.1", 1, 0), ("0.13.0", 2, 1)])
def test_an_untested_jax_gets_one_warning(version, rows, count, card, monkeypatch):
    monkeypatch.setattr(jax, "__version__", version)
    x, w = np.ones((rows, 128), np.float16), abstract_weight(128, 128)
    found = messages(jquant.UntestedJaxWarning, lambda w: (x @ w.T, jquant.take(w, range(9))), w)
    assert len(found) == count
    assert all("not under 0.13.0" in message for message in found)


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("capability", "head_dim", "implementation", "mask", "reason"),
    [
        ("9.0", 64, None, None, None),
        ("9.0", 16, "xla", None, None),
        ("9.0", 16, None, None, "head_dim"),
        ("9.0", 32, "mosaic_gpu", None, "head_dim"),
        ("9.0", 64, None, [[1]], "attention_mask"),
    ],
)
def test_a_models_attention_says_why_it_has_no_kernel(
    capability, head_dim, implementation, mask, reason, card
):
    card.compute_capability = capability
    config = tiny.config(head_dim=head_dim, num_hidden_layers=1)
    model = tiny.model(config, dtype="float16", implementation=implementation)
    found = messages(
        jquant.SlowPathWarning,
        lambda cache: model.decode([[1]], cache, attention_mask=mask),
        model.init_cache(1, 64),
    )
    assert [reason in message for message in found] == [True] * (reason is not None)
