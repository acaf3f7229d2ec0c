"""Tables and a plot from the GEMM benchmark's rows.

python -m benchmarks.gemm_report FOLDER/gemm.json
"""

import itertools
import json
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.gemm_grid import FEW_ROWS, MANY_ROWS, ROWS, SHAPES, SOME_ROWS
from benchmarks.tables import cells, grid, number

PEERS = ("Humming", "Machete", "Marlin", "GemLite", "PyTorch int4", "plain JAX")
STORED = ("gptq_gemm", "gptq_gemm, act-order")
TIE = 1.05
Table = dict[tuple[int, int, int], dict[str, float]]  # By (K, N, M), then by contender.


def speed_up(times: dict[str, float]) -> float:
    return min(times[who] for who in PEERS if who in times) / times["jquant"]


def floor(table: Table, k: int, n: int, m: int) -> float | None:
    """The time to read the weight, or to do the sums at cuBLAS's best rate, whichever is longer."""
    rates = [a * b * c / times["cuBLAS"] for (a, b, c), times in table.items() if "cuBLAS" in times]
    return max(table[k, n, 0]["read"], m * k * n / max(rates)) if (k, n, 0) in table else None


def summary(table: Table) -> str:
    def line(rows: Sequence[int]) -> list[str]:
        keys = [(*shape, m) for shape in SHAPES for m in rows]
        mean = statistics.geometric_mean(speed_up(table[key]) for key in keys)
        behind = [
            f"{k}×{n} at M={m}: {speed_up(table[k, n, m]):.2f}×"
            for k, n, m in keys
            if speed_up(table[k, n, m]) < 1 / TIE
        ]
        return [", ".join(map(str, rows)), f"{mean:.2f}×", "; ".join(behind) or "none"]

    header = "M", "speed-up over the fastest 4-bit peer (geometric mean)", "behind by over 5%"
    return grid(header, map(line, (FEW_ROWS, SOME_ROWS, MANY_ROWS)))


def headline(table: Table) -> str:
    keys = [(*shape, m) for shape in SHAPES for m in ROWS]
    names = [who for who in ("jquant", "baseline", *PEERS, "cuBLAS") if who in table[keys[0]]]
    lines = [
        [f"{k}×{n}", m, number(floor(table, k, n, m))]
        + [number(table[k, n, m].get(who)) for who in names]
        + [f"{speed_up(table[k, n, m]):.2f}×"]
        for k, n, m in keys
    ]
    return grid(["K×N", "M", "floor", *names, "speed-up"], lines)


def stored(table: Table) -> str:
    """`gptq_gemm` beside the packed layout and plain JAX."""
    lines = []
    for (k, n), m in itertools.product(SHAPES, ROWS):
        ours, act_order = table[k, n, m][STORED[0]], table[k, n, m].get(STORED[1])
        ratios = ours / table[k, n, m]["jquant"], table[k, n, m]["plain JAX"] / ours
        lines.append(
            [f"{k}×{n}", m, number(ours), *(f"{r:.2f}×" for r in ratios), number(act_order)]
        )
    return grid(
        ["K×N", "M", "gptq_gemm", "of packed", "speed-up over plain JAX", "act-order"], lines
    )


def variants(table: Table, rows: Sequence[dict[str, Any]]) -> str:
    """Each variant's time as a multiple of jquant's default, least to most over its shapes."""
    skipped = {"jquant", "cuBLAS", "read", *PEERS, *STORED}
    sizes = {(r["who"], r["K"], r["N"]): r["bytes"] for r in rows if "bytes" in r}
    lines = []
    for who, m in sorted({(who, key[2]) for key, times in table.items() for who in times}):
        if who in skipped:
            continue
        keys = [key for key, times in table.items() if key[2] == m and who in times]
        ratios = [table[key][who] / table[key]["jquant"] for key in keys]
        extra = [table[key][who] - table[key]["jquant"] for key in keys]
        rates = [
            sizes[who, k, n] / sizes["jquant", k, n] / ratio
            for (k, n, _), ratio in zip(keys, ratios, strict=True)
        ]
        spans = (ratios, "{:.2f}"), (extra, "{:+.1f}"), (rates, "{:.0%}")
        lines.append([who, m, *(f"{f.format(min(v))} to {f.format(max(v))}" for v, f in spans)])
    return grid(["variant", "M", "time, ×", "time, µs", "weight bytes a second"], lines)


def implied(table: Table, k: int, n: int, m: int) -> float:
    """A straight line between the neighbouring cells: along M, then along the weight's size."""
    by_shape = [np.interp(m, ROWS, [table[*s, r]["jquant"] for r in ROWS]) for s in SHAPES]
    return float(np.interp(k * n, [a * b for a, b in SHAPES], by_shape))


def cliffs(table: Table, most: int = 8) -> str:
    off_grid = [key for key in table if key[2] and not (key[:2] in SHAPES and key[2] in ROWS)]
    ranked = sorted((table[key]["jquant"] / implied(table, *key), key) for key in off_grid)[::-1]
    lines = [
        [f"{k}×{n}", m, number(table[k, n, m]["jquant"]), f"{ratio:.2f}×"]
        for ratio, (k, n, m) in ranked[:most]
    ]
    over = sum(ratio > 1.25 for ratio, _ in ranked)
    worst = grid(["K×N", "M", "µs", "of the implied time"], lines)
    return (
        f"{over} of {len(ranked)} cells off the grid take over 1.25× the implied time.\n\n{worst}"
    )


def plot(table: Table, card: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes, width = figure.subplots(), 0.8 / len(SHAPES)
    for i, (k, n) in enumerate(SHAPES):
        heights = [speed_up(table[k, n, m]) for m in ROWS]
        axes.bar(np.arange(len(ROWS)) + (i - 2) * width, heights, width, label=f"{k}×{n}")
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(ROWS)), map(str, ROWS))
    axes.set(xlabel="M, rows of activations", ylabel="fastest 4-bit peer's time / jquant's")
    axes.set_title(f"4-bit GEMM, bfloat16, groups of 128, on an {card}")
    figure.legend(title="K×N", frameon=False, loc="outside right center", fontsize="small")
    figure.savefig(path, dpi=110)


def write(results: dict[str, Any], folder: Path) -> None:
    """Prints the report, and writes it and its plot into `folder`."""
    rows = results["rows"]
    table: Any = cells(rows, ("K", "N", "M"))
    parts = [f"Kernel time in µs on an {results['card']}."]
    if any(row.get("who") in PEERS for row in rows):
        parts += [summary(table), headline(table)]
        plot(table, results["card"], folder / "gemm.png")
    if any(row.get("who") == STORED[0] for row in rows):
        parts.append(stored(table))
    parts += [variants(table, rows), cliffs(table)]
    parts += [f"FAILED {row}" for row in rows if "failure" in row]
    (folder / "gemm.md").write_text("\n\n".join(parts) + "\n")
    print(*parts, sep="\n\n")


if __name__ == "__main__":
    write(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[1]).parent)
