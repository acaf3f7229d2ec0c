"""A fixture for tests whose time goes to compiling many small programs."""

import jax
import pytest


@pytest.fixture(autouse=True)
def quick_compiles():
    """Turns off LLVM's optimizations on a CPU. XLA's own passes, partitioning too, still run."""
    name = "jax_disable_most_optimizations"
    before = jax.config.values[name]
    jax.config.update(name, jax.default_backend() == "cpu")
    yield
    jax.config.update(name, before)
