import json
import pathlib
import re

import pytest

ROOT = pathlib.Path(__file__).parents[1]

each_notebook = pytest.mark.parametrize(
    "path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem
)


@each_notebook
def test_it_is_committed_with_plots_and_no_local_path(path):
    outputs = [o for cell in json.loads(path.read_text())["cells"] for o in cell.get("outputs", [])]
    assert [o for o in outputs if o.get("data", {}).pop("image/png", None)]
    assert not [o for o in outputs if o["output_type"] == "error" or o.get("name") == "stderr"]
    assert not re.findall(r"(?<![\w/])/\w+/[\w.]+", json.dumps(outputs))


@pytest.mark.notebook
@each_notebook
def test_it_runs(path, monkeypatch):
    for name in "nbclient", "ipykernel", "matplotlib", "flax":
        pytest.importorskip(name, reason="needs the notebooks extra")
    import nbclient
    import nbformat

    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    nbclient.execute(nbformat.read(path, 4), cwd=path.parent, timeout=600)
