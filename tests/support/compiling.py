"""For tests that compile many small programs, or that count them."""

import contextlib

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


@contextlib.contextmanager
def compilations():
    """Gives a list, which fills with the name of each program that is compiled."""
    names = []

    def listen(event, *_, fun_name=None, **__):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
