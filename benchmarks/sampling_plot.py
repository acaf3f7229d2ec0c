"""Draws the results of `benchmarks.sampling`. It needs matplotlib, and no GPU.

python -m benchmarks.sampling_plot sampling.json docs/benchmarks/sampling.svg
"""

import argparse
import json
import pathlib
from typing import Any

import matplotlib.pyplot as plt
import numpy as np

from benchmarks.sampling import BATCHES, TOP_K, TOP_P, VOCAB

COLOURS = {"jquant": "#1f77b4", "FlashInfer": "#ff7f0e"}


def fastest(records: list[dict[str, Any]], library: str, filters: str, batch: int) -> float:
    """The time of a library's fastest route on normal float32 rows; NaN if it was not timed."""
    case = {"filter": filters, "batch": batch, "rows": "normal", "vocab": VOCAB, "dtype": "float32"}
    times = [
        record["us"]
        for record in records
        if case.items() <= record.items()
        and (record["sampler"] == library or record["sampler"].startswith(f"{library} "))
    ]
    return min(times, default=np.nan)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=pathlib.Path)
    parser.add_argument("picture", type=pathlib.Path)
    options = parser.parse_args()
    records = [record for record in json.loads(options.results.read_text()) if "us" in record]

    plt.rcParams["svg.fonttype"] = "none"
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.6), sharey=True, layout="constrained")
    places = np.arange(len(BATCHES))
    for panel, filters in zip(panels, (TOP_P, TOP_K), strict=True):
        for i, (library, colour) in enumerate(COLOURS.items()):
            times = [fastest(records, library, filters, batch) for batch in BATCHES]
            bars = panel.bar(places + 0.4 * (i - 0.5), times, 0.4, label=library, color=colour)
            panel.bar_label(bars, fmt="%.1f", fontsize=8)
        panel.set(title=filters)
        panel.set_xticks(places, [f"batch {batch}" for batch in BATCHES])
    panels[0].set_ylabel("kernel time, µs")
    panels[0].legend(loc="upper left")
    figure.suptitle(f"Sampling from {VOCAB} float32 logits on {records[0]['card']}")
    figure.savefig(options.picture)


if __name__ == "__main__":
    main()
