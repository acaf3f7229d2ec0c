"""Benchmark rows as Markdown."""

from collections.abc import Iterable, Sequence
from typing import Any

from benchmarks.runner import Row


def cells(rows: Iterable[Row], keys: Sequence[str]) -> dict[tuple[Any, ...], dict[str, float]]:
    """The time of each contender (``who``), for each value of `keys`, sorted."""
    table: dict[tuple[Any, ...], dict[str, float]] = {}
    for row in rows:
        if "us" in row:
            table.setdefault(tuple(row[key] for key in keys), {})[row["who"]] = row["us"]
    return dict(sorted(table.items()))


def grid(header: Sequence[Any], lines: Iterable[Sequence[Any]]) -> str:
    lines = [header, ["---"] * len(header), *lines]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def number(us: float | None) -> str:
    return "–" if us is None else f"{us:.0f}" if us >= 100 else f"{us:.1f}"


def markdown(rows: Sequence[Row], keys: Sequence[str]) -> str:
    """A line for each value of `keys` and a column for each contender; then any failures."""
    table = cells(rows, keys)
    names = list(dict.fromkeys(row["who"] for row in rows if "us" in row))
    lines = ([*key, *(number(times.get(name)) for name in names)] for key, times in table.items())
    failures = [f"\nFAILED {row}" for row in rows if "failure" in row]
    return "\n".join([grid([*keys, *names], lines), *failures])
