"""Runs the manual's Python examples: each page's, in order, as one script in a new process."""

import os
import pathlib
import re
import shutil
import subprocess
import sys

import pytest

import jquant
import pallas_kernels
from tests.support import tiny
from tests.support.isolation import fresh_cache  # noqa: F401

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
OPTIONAL = ("flax", "equinox", "optax", "orbax")
HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# What a page leaves to its reader.
GIVEN = {
    "quantize.md": "import jax\n"
    "dense1, dense2, x = jax.random.normal(jax.random.key(0), (3, 64, 64))\n"
}


def examples(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The files that the manual opens. The models are tiny, as a path beats a Hub id."""
    folder = tmp_path_factory.mktemp("models")
    config = tiny.config(num_hidden_layers=1, max_position_embeddings=512)
    (dense := folder / HUB_MODEL).parent.mkdir()
    tiny.write(dense, config, files=tiny.tokenizer_files(chat_template=tiny.TEMPLATE))
    model = jquant.LanguageModel.from_pretrained(dense, bits=4, group_size=32)
    model.save_pretrained(folder / "models" / "llama-gptq", format="gptq")
    for name in "notes.txt", "other.txt":
        (folder / name).write_text(" ".join(map(str, range(300))))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page, models, tmp_path):
    code = GIVEN.get(page.name, "") + examples(page)
    for name in filter(code.__contains__, OPTIONAL):
        pytest.importorskip(name)
    shutil.copytree(models, tmp_path, dirs_exist_ok=True)
    quick = {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1", "HF_HUB_OFFLINE": "1"}
    env = os.environ | quick | {"PYTHONPATH": str(ROOT)}
    result = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


def test_the_reference_names_everything_public():
    reference = (ROOT / "docs" / "api.md").read_text()
    names = [*jquant.__all__, *jquant.nn.__all__, *pallas_kernels.__all__]
    for cls in jquant.QuantizedArray, jquant.LanguageModel:
        names += [name for name in vars(cls) if not name.startswith("_")]
    assert [name for name in names if not re.search(rf"`[\w.]*\b{name}\b", reference)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
