import json

import numpy as np
import pytest

from jquant.layers.rope import locate
from jquant.models.families import read_spec
from tests.support import goldens, tiny

CASES = json.loads((goldens.FOLDER.parent / "cases" / "ropes.json").read_text())["cases"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["rope_scaling"]["rope_type"])
def test_angles_match_transformers(case):
    rope = read_spec(tiny.config(rope_scaling=case["rope_scaling"])).blocks[0].mixer.rope
    positions = locate(np.array([[5]]), None, rope, np.array([case["length"]]))
    expected = case["scale"] * np.exp(5j * np.array(case["frequencies"]))
    np.testing.assert_allclose((positions.cos + 1j * positions.sin)[0, 0], expected, atol=2e-6)
