"""Warnings about how an operation runs. Each is given once in a process."""

import contextlib
import contextvars
import functools
import warnings
from collections.abc import Iterable, Iterator

import jax

from pallas_kernels import target


class SlowPathWarning(UserWarning):
    """A GPU is present, but an operation runs on it without its kernel."""


class UntestedJaxWarning(UserWarning):
    """The kernels run under a version of JAX with which they have not been tested on a GPU."""


_CATEGORIES = {category.__name__: category for category in (SlowPathWarning, UntestedJaxWarning)}
Notice = tuple[str, str]  # A category's name, and a message.
_recorded: contextvars.ContextVar[list[Notice]] = contextvars.ContextVar("recorded")


def warn_of_slow_path(operation: str, reason: str) -> None:
    """Says that `operation` takes its jnp path, if this process has a GPU."""
    if target.local_gpu() is not None:
        message = f"{operation} is using its slower jnp path on this GPU: {reason}."
        give([(SlowPathWarning.__name__, message)])


def warn_of_untested_jax() -> None:
    if jax.__version__ not in target.TESTED_JAX:
        message = (
            f"jquant's kernels have been tested on a GPU under jax "
            f"{', '.join(target.TESTED_JAX)}, but not under {jax.__version__}, where they may "
            f"fail or hang. Install 'jax[cuda13]=={target.TESTED_JAX[-1]}', or pass "
            "implementation='xla'."
        )
        give([(UntestedJaxWarning.__name__, message)])


@contextlib.contextmanager
def recording() -> Iterator[list[Notice]]:
    """Lists the warnings given inside it, so that a cached trace can `give` them again later."""
    notices: list[Notice] = []
    token = _recorded.set(notices)
    try:
        yield notices
    finally:
        _recorded.reset(token)


def give(notices: Iterable[Notice]) -> None:
    for category, message in notices:
        _recorded.get([]).append((category, message))
        _warn_once(category, message)


@functools.cache
def _warn_once(category: str, message: str) -> None:
    warnings.warn(message, _CATEGORIES[category], stacklevel=2)
