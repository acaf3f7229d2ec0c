"""Text from a file, made safe to show."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """`text` with control characters written as escapes, so that a terminal does not obey them."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def listed(names: Sequence[str]) -> str:
    """The first few of some files' names."""
    more = f" and {len(names) - 8} more" if len(names) > 8 else ""
    return printable(", ".join(names[:8])) + more
