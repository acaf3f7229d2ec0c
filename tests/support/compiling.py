"""For tests that count compilations."""

import contextlib

import jax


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
