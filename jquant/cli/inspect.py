"""Show a checkpoint's format, and each layer's type, groups and size, from its headers alone."""

import argparse
import math
import re
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from jquant.checkpoint import cache
from jquant.checkpoint.reader import Contents, Reader, stored_bytes
from jquant.formats import fused
from jquant.formats.base import CheckpointWarning
from jquant.formats.messages import printable
from jquant.formats.module import Geometry, Module


class _Row(NamedTuple):
    name: str
    shape: tuple[int, ...]
    storage: str
    groups: str
    nbytes: int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none of its own."""


def run(args: argparse.Namespace) -> None:
    reader = Reader(args.model, revision=args.revision)
    with reader.open(headers_only=True) as contents:
        rows = sorted(_rows(contents), key=lambda row: _natural_order(row.name))
    for label, value in _summary(reader, contents, rows):
        print(f"{label:<10} {printable(value)}")
    print()
    _print_table(rows)
    if contents.damage:
        warnings.warn(contents.damage, CheckpointWarning, stacklevel=1)


def _rows(contents: Contents) -> Iterator[_Row]:
    for name, entry in contents.entries.items():
        if not isinstance(entry, Module):
            yield _Row(printable(name), entry.shape, entry.dtype.name, "", entry.nbytes)
            continue
        assert contents.format is not None
        geometry = fused.describe(contents.format, entry)
        n, k = geometry.out_features, geometry.in_features
        yield _Row(
            printable(name),
            geometry.stack + ((k, n) if geometry.transposed else (n, k)),
            f"{geometry.bits} bits" if geometry.encoding == "int" else printable(geometry.encoding),
            _groups(geometry) + ", act-order" * geometry.act_order,
            stored_bytes(entry),
        )


def _groups(geometry: Geometry) -> str:
    rows, size = geometry.group_rows, geometry.group_size
    if size is None:
        return {None: "whole tensor", 1: "whole row"}.get(rows, f"{rows} whole rows")
    return str(size) if rows == 1 else f"{rows} x {size}"


def _summary(reader: Reader, contents: Contents, rows: list[_Row]) -> Iterator[tuple[str, str]]:
    quantized = [row for row in rows if row.groups]
    yield "source", reader.source.label
    if model_type := reader.config.get("model_type"):
        yield "model", str(model_type)
    yield "format", contents.format.name if contents.format and quantized else "dense"
    shards = contents.files.shards
    yield "files", shards[0] if len(shards) == 1 else f"{len(shards)} shards"
    for label, part in ("quantized", quantized), ("dense", [r for r in rows if not r.groups]):
        weights, nbytes = sum(math.prod(r.shape) for r in part), sum(r.nbytes for r in part)
        if weights:
            counts = f"{len(part)} tensors, {weights:,} weights, {_size(nbytes)}"
            yield label, f"{counts}, {8 * nbytes / weights:.2f} bits a weight"
    yield "total", _size(sum(row.nbytes for row in rows))
    yield "cache", _cache_entry(contents)


def _cache_entry(contents: Contents) -> str:
    if (path := contents.cache_path) is None:
        return "none: nothing needs repacking"
    try:
        state = _size(path.stat().st_size)
    except OSError:
        state = "not written yet"
    return f"{path} ({state}{'' if cache.is_enabled() else '; turned off by JQUANT_NO_CACHE'})"


def _print_table(rows: list[_Row]) -> None:
    table = [("tensor", "shape", "stored as", "group size", "size")]
    table += [(r.name, str(list(r.shape)), r.storage, r.groups, _size(r.nbytes)) for r in rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for *cells, size in table:
        print(*map(str.ljust, cells, widths), size.rjust(widths[-1]), sep="  ")


def _natural_order(name: str) -> str:
    """A key under which layer 2 comes before layer 10."""
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(9), name)


def _size(nbytes: int) -> str:
    for unit, scale in ("GB", 1e9), ("MB", 1e6), ("kB", 1e3):
        if nbytes >= scale:
            return f"{nbytes / scale:.2f} {unit}"
    return f"{nbytes} B"
