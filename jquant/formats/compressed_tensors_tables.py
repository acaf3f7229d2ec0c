"""Saving a quantized embedding beside float weights, in a way that transformers opens.

transformers fails on an embedding that has no ``weight``, so its codes are not packed. It also
leaves a tied head with the bare codes, unless the head is stored as a quantized module too.
Checkpoints of integers alone keep the packed table, as llm-compressor writes it, with a warning.
"""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from jquant.array import QuantizedArray
from jquant.formats.base import CheckpointWarning
from jquant.formats.compressed_tensors_bytes import G_IDX, SCALE, ZERO
from jquant.formats.compressed_tensors_schemes import Scheme, Targets
from jquant.formats.module import WEIGHT, join
from jquant.formats.survey import HEAD, host_codes, is_embedding

_HEAD = join(HEAD, WEIGHT)


def tied_head(tensors: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """The head, if the config ties it to a quantized embedding and `tensors` leave it out."""
    tables = [w for w in _tables(tensors).values() if w.encoding in ("int", "fp8")]
    # Some families tie by default, and a model of any other would not lack its head.
    is_tied = config.get("tie_word_embeddings", "model_type" in config) and _HEAD not in tensors
    return {_HEAD: tables[0]} if is_tied and len(tables) == 1 else {}


def unpacked_paths(tensors: Mapping[str, Any]) -> list[str]:
    """The integer modules that get a byte for each code: embeddings, and a head that is one."""
    tables = {path: w for path, w in _tables(tensors).items() if w.encoding == "int"}
    head = tensors.get(_HEAD)
    is_copy = isinstance(head, QuantizedArray) and any(
        head is w or np.array_equal(head.to_stored()[0]["tiles"], w.to_stored()[0]["tiles"])
        for w in tables.values()
    )
    return [*tables, *[HEAD] * is_copy]


def warn_if_packed(schemes: Mapping[str, Scheme], before: Targets | None) -> None:
    """An embedding that was quantized in this format `before` is saved as it came, silently."""
    packed = [path for path, s in schemes.items() if is_embedding(path) and not s.is_unpacked]
    if paths := [path for path in packed if not (before and before.has_embedding(path))]:
        warnings.warn(
            f"{paths[0]!r} looks like a quantized embedding, and is saved packed. transformers "
            "cannot open such a checkpoint: for it, leave the embedding dense.",
            CheckpointWarning,
            stacklevel=2,
        )


def encode(w: QuantizedArray, scheme: Scheme) -> dict[str, Any]:
    """The parts of an integer weight with a signed byte for each code."""
    codes, scales, zeros, g_idx = host_codes(w)
    middle = np.uint8(2 ** (w.bits - 1))
    parts = {WEIGHT: (codes - middle).view(np.int8), SCALE: scales}
    if not scheme.symmetric:
        parts[ZERO] = (zeros - middle).astype(np.int8)
    if scheme.act_order:
        parts[G_IDX] = g_idx
    return parts


def _tables(tensors: Mapping[str, Any]) -> dict[str, QuantizedArray]:
    """The quantized embeddings by path; none if all quantized weights are integers."""
    quantized = {
        name.rpartition(".")[0]: w for name, w in tensors.items() if isinstance(w, QuantizedArray)
    }
    if all(w.encoding == "int" for w in quantized.values()):
        return {}
    return {path: w for path, w in quantized.items() if is_embedding(path) and w.ndim == 2}
