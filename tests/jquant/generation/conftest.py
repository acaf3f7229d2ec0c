import types

import jax
import pytest

from jquant.generation import prefix_cache, steps
from tests.jquant.generation import shared


@pytest.fixture
def model():
    return shared.tiny_model()


@pytest.fixture
def paged():
    return shared.paged_model()


@pytest.fixture(autouse=True)
def nothing_kept_from_other_tests(monkeypatch):
    monkeypatch.setattr(prefix_cache, "_entries", ())


@pytest.fixture
def spy(monkeypatch):
    """The shapes of each call of decode steps; the tokens and the places of each prefill."""
    seen = types.SimpleNamespace(caches=[], pools=[], read=[])

    def advance(decoder, cache, *others, advance=steps.advance):
        if isinstance(jax.tree.leaves(cache.layers)[0], jax.Array):  # Else it is being compiled.
            seen.caches.append((cache.batch, cache.max_length))
            seen.pools.append(len(jax.tree.leaves(cache.layers)[0]))
        return advance(decoder, cache, *others)

    def ids_and_mask(rows, size, ids_and_mask=steps.ids_and_mask):
        seen.read.append((sum(map(len, rows)), len(rows) * size))
        return ids_and_mask(rows, size)

    monkeypatch.setattr(steps, "advance", advance)
    monkeypatch.setattr(steps, "ids_and_mask", ids_and_mask)
    return seen
