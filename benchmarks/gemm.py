"""Times the dequant-GEMM on a Hopper GPU, beside other kernels, and checks each result first.

python -m benchmarks.gemm --out FOLDER [--suites headline stored formats cliffs]
"""

import argparse
import functools
import importlib.util
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks import gemm_cases, gemm_report, runner, timing
from benchmarks.gemm_cases import Variant
from benchmarks.gemm_grid import (
    FEW_ROWS,
    LARGE_SHAPES,
    LAYER_ROWS,
    LAYERS,
    ROWS,
    SHAPES,
    SWEPT_ROWS,
    SWEPT_SHAPES,
)

Plan = list[tuple[Variant, int, int, Sequence[int]]]

FORMATS = (
    Variant("2 bits", bits=2),
    Variant("3 bits", bits=3),
    Variant("8 bits", bits=8),
    Variant("group 32", group_size=32),
    Variant("group 64", group_size=64),
    Variant("act-order", act_order=True),
)


def plan(suites: Sequence[str], baseline: str | None, every_m: bool) -> Plan:
    """The cases that run in JAX."""
    entries: Plan = [(Variant(), *shape, ROWS) for shape in SHAPES]
    if baseline:
        entries += [(Variant("baseline", baseline=baseline), *shape, ROWS) for shape in SHAPES]
    if "headline" in suites or "stored" in suites:
        entries += [(Variant("plain JAX"), *shape, ROWS) for shape in SHAPES]
    if "stored" in suites:
        entries += [(Variant("gptq_gemm"), *shape, ROWS) for shape in SHAPES]
        act_order = Variant("gptq_gemm, act-order", act_order=True)
        entries += [(act_order, *shape, (1, 16, 128)) for shape in SHAPES]
    if "formats" in suites:
        entries += [(v, *shape, (1, 16)) for v in FORMATS for shape in LARGE_SHAPES]
        for variant, rows in (
            (Variant("portable", target="sm_80"), (*FEW_ROWS, 512)),
            (Variant("batch-invariant", batch_invariant=True), (1, 16, 128, 4096)),
            (
                Variant("invariant, groups of 32", group_size=32, batch_invariant=True),
                (1, 16, 128, 4096),
            ),
            (Variant("float16 scales", scale_dtype="float16"), (1, 512)),
        ):
            entries += [(variant, *shape, rows) for shape in SHAPES]
    if "cliffs" in suites:
        swept = [m for m in (range(1, 601) if every_m else SWEPT_ROWS) if m not in ROWS]
        chunks = [swept[i : i + 8] for i in range(0, len(swept), 8)]
        entries += [(Variant(), *shape, chunk) for shape in SWEPT_SHAPES for chunk in chunks]
        layers = {shape for shapes in LAYERS.values() for shape in shapes} - set(SHAPES)
        entries += [(Variant(), *shape, LAYER_ROWS) for shape in sorted(layers)]
    return entries


def peer_cases(who: str, shapes: Sequence[tuple[int, int]]) -> Iterator[runner.Case]:
    from benchmarks import gemm_peers  # PyTorch is imported by the peers' processes alone.

    return gemm_peers.read_cases(shapes) if who == "read" else gemm_peers.cases(who, shapes, ROWS)


def peer_jobs() -> list[runner.Job]:
    """A job for each peer that is installed; a job for each shape where a peer must compile."""
    if importlib.util.find_spec("torch") is None:
        return []
    libraries = Path(os.environ.get("PEERS_LIB", "."))
    built = [
        who for who in ("Marlin", "Machete") if (libraries / f"{who.lower()}_bf16.so").exists()
    ]
    compiling = [who for who in ("Humming", "GemLite") if importlib.util.find_spec(who.lower())]
    work = [(who, [shape]) for who in compiling for shape in SHAPES]
    work += [(who, list(SHAPES)) for who in ("read", "cuBLAS", "PyTorch int4", *built)]
    return [functools.partial(peer_cases, *item) for item in work]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    suites = ["headline", "stored", "formats", "cliffs"]
    parser.add_argument("--out", type=Path, required=True, help="for gemm.md, .json and .png")
    parser.add_argument("--suites", nargs="*", choices=suites, default=suites)
    parser.add_argument("--baseline", help="another Pallas GEMM to time: see gemm_cases.Variant")
    parser.add_argument("--every-m", action="store_true", help="sweep all of M = 1 to 600; slow")
    args = parser.parse_args()

    # The default allocator grows by doubling, and thirty processes share the card.
    os.environ.setdefault("XLA_PYTHON_CLIENT_ALLOCATOR", "cuda_async")
    entries, workers = plan(args.suites, args.baseline, args.every_m), os.cpu_count() or 1
    jobs = [functools.partial(gemm_cases.cases, entries[i::workers]) for i in range(workers)]
    rows = runner.run([*jobs, *(peer_jobs() if "headline" in args.suites else [])])
    results = {"card": timing.card(), "rows": rows}
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "gemm.json").write_text(json.dumps(results))
    gemm_report.write(results, args.out)


if __name__ == "__main__":
    main()
