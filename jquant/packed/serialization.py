"""A packed weight outside the process: as arrays with a description, and in an exported program."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jquant.packed import checks, packing
from jquant.packed.packing import Packing
from jquant.packed.padding import Pieces
from jquant.packed.weight import PackedWeight, Split
from pallas_kernels import (
    LAYOUT_VERSION,
    NEWEST_LAYOUT_VERSION,
    SCALE_BLOCKS,
    TILE_K,
    Layout,
    check_shape,
    load_runtime,
)

_SINCE_2 = ("encoding", "scale_rows")  # The fields of a `Layout` that version 1 does not store.


def version_of(w: PackedWeight) -> int:
    """The oldest layout version that holds `w`. Version 1 has no stacks."""
    return max(w.packing.layout.version, 2 if w.ndim > 2 else 1)


def describe(w: PackedWeight) -> tuple[dict[str, jax.Array], dict[str, Any]]:
    """See `QuantizedArray.to_stored`. `w` is in one piece."""
    arrays = {"tiles": w.tiles} | ({} if w.order is None else {"order": w.order})
    layout = w.packing.layout
    version = version_of(w)
    newer = {name: getattr(layout, name) for name in _SINCE_2 if version > 1}
    return arrays, newer | {
        "layout_version": version,
        "shape": [*w.shape[:-2], *w.out_in],
        "bits": layout.bits,
        "group_size": w.packing.group_size,
        "stride": w.packing.stride,
        "scale_dtype": layout.scale_dtype,
        "ordered": w.order is not None,
        "transposed": w.transposed,
    }


def read(arrays: Mapping[str, Any], description: Mapping[str, Any]) -> PackedWeight:
    """Undoes `describe`."""
    if (version := description.get("layout_version")) not in (1, NEWEST_LAYOUT_VERSION):
        raise ValueError(
            f"The weight has layout version {version!r}; this jquant reads versions up to "
            f"{NEWEST_LAYOUT_VERSION}. Upgrade jquant."
        )
    try:
        tiles, order = arrays["tiles"], arrays["order"] if description["ordered"] else None
        plan = _checked_packing(tiles, order, description)
        transposed = bool(description["transposed"])
    except (KeyError, TypeError, IndexError) as error:
        problem = f"is incomplete or malformed for layout version {version}: {error!r}"
        raise ValueError(f"The packed weight {problem}.") from error
    return jax.device_put(PackedWeight(tiles, order, plan, transposed))


def register_for_export(cls: type) -> None:
    """Lets `jax.export` serialize a function that takes quantized weights."""
    jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=f"jquant.QuantizedArray.v{LAYOUT_VERSION}",
        serialize_auxdata=_write_static,
        deserialize_auxdata=_read_static,
        from_children=lambda static, leaves: cls(*leaves[:2], *static, *leaves[2:]),
    )


def _write_static(static: tuple[Packing, bool, Split | None]) -> bytes:
    return json.dumps([dataclasses.astuple(static[0]), *static[1:]]).encode()


def _read_static(data: bytes) -> tuple[Packing, bool, Split | None]:
    load_runtime()  # The program that is being read may hold kernels.
    (layout, group_size, stride, outputs, inputs), transposed, split = json.loads(data)
    plan = Packing(Layout(*layout), group_size, stride, Pieces(*outputs), Pieces(*inputs))
    fields: list[Any] = [tuple(item) if isinstance(item, list) else item for item in split or ()]
    return plan, transposed, Split(*fields) if fields else None


def _checked_packing(tiles: Any, order: Any, description: Mapping[str, Any]) -> Packing:
    *stack, n, k = map(int, description["shape"])
    fields = {name: description[name] for name in _SINCE_2 if description["layout_version"] > 1}
    scheme = fields.get("encoding", "int"), description["bits"], description["group_size"]
    (bits, group_size), stride = checks.check_scheme(*scheme), description["stride"]
    groups = packing.count_groups(k, group_size)
    if groups == 1:
        agrees = stride is None and order is None
    else:
        agrees = stride > 0 and stride % min(SCALE_BLOCKS) == 0
        agrees &= stride == group_size if order is None else (groups - 1) * stride < order.shape[-1]
    if not agrees or min(*stack, n, k) < 1:
        raise ValueError(f"The packed weight's description contradicts itself: {description}.")
    layout = packing.layout_for(stride, bits=bits, scale_dtype=description["scale_dtype"], **fields)
    shape = layout.shape(n, k if order is None else order.shape[-1])
    check_shape("tiles", tiles, (*stack, *shape), f"a weight {[*stack, n, k]} in {layout}")
    if tiles.dtype != np.uint32 or (order is not None and order.dtype != np.int32):
        raise ValueError("A packed weight's tiles must be uint32, and its order int32.")
    if order is not None:
        check_shape("order", order, (*stack, shape[1] * TILE_K), "one entry for each position")
        wanted = np.minimum(np.arange(order.shape[-1]), k)
        if len(wanted) < k or (np.sort(np.asarray(order)) != wanted).any():
            raise ValueError(f"A packed weight's order must name each of its {k} inputs once.")
    return Packing(layout, group_size, stride, *packing.axes_of(n, k, order))
