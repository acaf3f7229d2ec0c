"""Makes Ctrl-C end the command line quietly, from before jax is imported until the process exits.

Python imports the package before any of the command line's code runs, so the package imports this
module first. In any other program it changes nothing.
"""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

STATUS = 130  # As a shell reports SIGINT.


@contextlib.contextmanager
def raising() -> Iterator[None]:
    """A context in which Ctrl-C raises KeyboardInterrupt, so that a command can clean up."""
    if signal.getsignal(signal.SIGINT) is not _exit:
        yield
        return
    report = sys.unraisablehook

    def exit_or_report(event: Any) -> None:
        # Python discards an exception in a finalizer or in JAX's garbage collection callback.
        (_exit if event.exc_type is KeyboardInterrupt else report)(event)

    sys.unraisablehook = exit_or_report
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, _exit)


def _exit(*_: Any) -> NoReturn:
    """Raises nothing, since an import can swallow an exception or turn it into another."""
    os._exit(STATUS)


def _is_command_line() -> bool:
    if sys.argv[:1] == ["-m"]:  # Python sets this while it imports the package of `-m`.
        return sys.orig_argv[-len(sys.argv)] in ("jquant", "-mjquant")
    return bool(sys.argv) and os.path.basename(sys.argv[0]) in ("jquant", "jquant.exe")


# A shell starts a background job with the signal ignored, and then it stays so.
if _is_command_line() and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
    signal.signal(signal.SIGINT, _exit)
