"""Loading in several threads, as for a GPU."""

import hashlib
import json
import types

import numpy as np
import pytest

import jquant
from jquant.checkpoint import read_ahead
from pallas_kernels import target
from tests.support import goldens


@pytest.fixture(autouse=True)
def card(monkeypatch):
    card = types.SimpleNamespace(compute_capability="9.0", core_count=132)
    monkeypatch.setattr(target, "local_gpu", lambda: card)


@pytest.mark.filterwarnings("ignore::jquant.SlowPathWarning", "ignore::jquant.UntestedJaxWarning")
def test_the_weights_are_the_home_tools_and_no_cache_is_written():
    folder = goldens.FOLDER / "gptq_qwen3_dynamic_sharded"
    checkpoint = jquant.load(folder)
    for path, digest in json.loads((folder / "meta.json").read_text())["weight_sha256"].items():
        dense = np.asarray(checkpoint[f"{path}.weight"].dequantize("float32")) + 0.0
        assert hashlib.sha256(dense.tobytes()).hexdigest()[:16] == digest
    assert not jquant.cache_path(folder).exists()


def test_results_keep_their_order_and_reading_stays_within_its_window():
    started, sizes = [], dict.fromkeys(map(str, range(20)), 2**30)
    for i, name in enumerate(read_ahead.read_ahead(lambda n: started.append(n) or n, sizes)):
        assert name == str(i)
        assert len(started) <= i + 3


def test_the_first_error_in_the_files_order_is_raised():
    def read(name):
        raise ValueError(name)

    with pytest.raises(ValueError, match="first"):
        list(read_ahead.read_ahead(read, {"first": 1, "second": 1}))
