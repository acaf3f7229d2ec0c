"""For GPU tests that call the same kernels many times."""

ONCE = False  # Set by --lower-only, where a second call shows nothing.


def repeats(count, least=1):
    return least if ONCE else count
