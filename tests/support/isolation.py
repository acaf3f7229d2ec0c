"""Fixtures for tests that load checkpoints."""

import warnings

import pytest

import jquant


@pytest.fixture(autouse=True)
def fresh_cache(tmp_path_factory, monkeypatch):
    """An empty repack cache, away from the user's."""
    folder = tmp_path_factory.mktemp("assets")
    monkeypatch.setenv("HF_ASSETS_CACHE", str(folder))
    monkeypatch.delenv("JQUANT_NO_CACHE", raising=False)
    return folder


@pytest.fixture(autouse=True)
def strict_warnings():
    """Fails a test on any warning about a checkpoint that it does not expect."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", jquant.CheckpointWarning)
        yield
