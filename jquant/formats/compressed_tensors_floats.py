"""Saving FP8, NVFP4 and MXFP4 weights as compressed-tensors."""

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np

from jquant.array import FloatCodes, QuantizedArray
from jquant.formats.byte_codes import PER_ROW, PER_TENSOR, Block, pack_nibbles
from jquant.formats.compressed_tensors_bytes import CODES, GLOBAL_SCALE, SCALE, note_of, reciprocal
from jquant.formats.compressed_tensors_schemes import Scheme
from jquant.formats.module import WEIGHT, join
from jquant.formats.survey import does_not_fit
from jquant.packed.checks import check_encoding
from jquant.packed.codes import E4M3


def choose_schemes(
    weights: Mapping[str, QuantizedArray], before: Mapping[str, Scheme]
) -> dict[str, Scheme]:
    """A scheme for each float weight: the one it had `before`, or that with the fewest scales.

    Weights with the same groups get the same scheme if one holds them all, since a reader that
    joins q, k and v needs theirs to agree.
    """
    options = {path: _schemes_that_hold(path, w, before.get(path)) for path, w in weights.items()}
    alike = collections.defaultdict(list)
    for path, w in weights.items():
        alike[w.encoding, w.group_size].append(path)
    chosen = {}
    for paths in alike.values():
        shared = [s for s in options[paths[0]] if all(s in options[path] for path in paths)]
        for path in paths:
            is_kept = before.get(path) in options[path]
            chosen[path] = before[path] if is_kept else (shared or options[path])[0]
    return {path: chosen[path] for path in weights}


def _schemes_that_hold(path: str, w: QuantizedArray, before: Scheme | None) -> list[Scheme]:
    """In the order of their numbers of scales."""
    if w.ndim > 2:
        first, *others = (_schemes_that_hold(path, w[i], before) for i in range(len(w)))
        return [scheme for scheme in first if all(scheme in other for other in others)]
    (n, k), size = w.shape, w.group_size
    _, scales, global_scale = FloatCodes(*w.to_codes())
    if w.encoding != "fp8":
        need = None
        if k % (size or k):
            need = f"the group size {size} to divide the inputs"
        elif global_scale is not None and global_scale.ndim:
            need = "one global scale for all rows: save the parts of a joined weight"
        elif global_scale is not None and not np.isfinite(reciprocal(global_scale)):
            need = f"a global scale that has a reciprocal; got {global_scale}"
        if need:
            raise does_not_fit(f"{path!r} [{n}, {k}]", "compressed-tensors", need)
        return [Scheme.of_floats(check_encoding(w.encoding), Block(1, size))]
    blocks = [(PER_TENSOR, "tensor")]
    blocks += [(Block(size, size), "block")] * (size is not None) + [(PER_ROW, "channel")]
    # Only the block strategy allows a short last group.
    blocks += [(Block(1, size), "group")] * (size is not None and k % size == 0)
    blocks += [(Block(1, size), "block")] * (size is not None)
    schemes = [Scheme.of_floats("fp8", *pair) for pair in blocks]
    if before and before.encoding == "fp8" and before.group_size == size and before not in schemes:
        schemes.append(before)
    host = np.asarray(scales)
    return [s for s in schemes if (s.block.by_row(_per_block(host, s.block), n, k) == host).all()]


def _per_block(scales: np.ndarray, block: Block) -> np.ndarray:
    """The first of the scales ``[N, groups]`` in each block."""
    return scales[:: block.rows or len(scales), : None if block.columns else 1]


def encode(w: QuantizedArray, scheme: Scheme) -> dict[str, Any]:
    """The parts of a float weight."""
    stored = FloatCodes(*w.to_codes())
    codes, scales = np.asarray(stored.codes), np.asarray(stored.scales)
    if w.encoding == "fp8":
        shape = scheme.block.shapes(*w.shape)[0]
        return {WEIGHT: codes.view(E4M3), SCALE: _per_block(scales, scheme.block).reshape(shape)}
    packed = pack_nibbles(codes)
    if w.encoding == "mxfp4":
        return {CODES: packed, SCALE: scales.view(np.uint8)}
    return {CODES: packed, SCALE: scales, GLOBAL_SCALE: reciprocal(stored.global_scale)[None]}


def notes(path: str, w: QuantizedArray) -> dict[str, str]:
    """NVFP4's factor, if taking its reciprocal twice changes the last bit."""
    factor = FloatCodes(*w.to_codes()).global_scale
    is_exact = reciprocal(reciprocal(factor)) == np.float32(factor)
    return {} if is_exact else {join(path, GLOBAL_SCALE): note_of(factor)}
