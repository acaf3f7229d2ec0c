"""The "jquant" format: weights in the kernels' own layout, so that loading repacks nothing.

    <name>.jquant_tiles  uint32  the packed weight
    <name>.jquant_order  int32   with act-order or an unusual group size

The file's metadata describes each weight, in JSON, under the name of its tiles.
"""

import json
from collections.abc import Mapping
from typing import Any, Self

from jquant.array import QuantizedArray
from jquant.formats import settings as read
from jquant.formats.base import Format, WritableFormat
from jquant.formats.module import Geometry, Module, join
from jquant.formats.settings import Settings
from jquant.packed.serialization import version_of
from pallas_kernels import LAYOUT_VERSION, NEWEST_LAYOUT_VERSION

FORMAT_VERSION = 1

_NEWEST = {"format_version": FORMAT_VERSION, "layout_version": NEWEST_LAYOUT_VERSION}
_PREFIX = "jquant_"
_TILES = f"{_PREFIX}tiles"


class Native(WritableFormat):
    name = "jquant"
    parts = (_TILES, f"{_PREFIX}order")

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        for key, newest in _NEWEST.items():
            if (version := read.integer(settings, key)) not in range(1, newest + 1):
                raise ValueError(
                    f"The checkpoint's {key} is {version}; this jquant reads versions up to "
                    f"{newest}. Upgrade jquant, or convert it with the version that saved it."
                )

    def weight_name(self, path: str) -> str:
        return path

    def module_path(self, name: str) -> str:
        return name

    @classmethod
    def writable(cls, name: str, tensor: Any) -> Any:
        return tensor

    def describe(self, module: Module) -> Geometry:
        description = _description(module)
        try:
            *stack, n, k = map(int, description["shape"])
            size = description["group_size"]
            # A group size that needs padding also stores an order, but then the stride differs.
            act_order = bool(description["ordered"]) and description["stride"] == size
            bits, transposed = int(description["bits"]), bool(description["transposed"])
            encoding = str(description.get("encoding", "int"))
            return Geometry(
                n, k, bits, size and int(size), act_order, transposed, encoding, stack=tuple(stack)
            )
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise module.error(_TILES, f"has a malformed description: {error!r}") from None

    def decode(self, module: Module) -> QuantizedArray:
        description = _description(module)
        if description.get("ordered"):
            module.require(self.parts[1], ("int32",), *module.parts[_TILES].shape[:-3], None)
        arrays = {part.removeprefix(_PREFIX): module.read(part) for part in module.parts}
        with module.blaming(_TILES):
            return QuantizedArray.from_stored(arrays, description)

    @classmethod
    def for_weights(cls, tensors: Mapping[str, Any], origin: Format | None) -> Self:
        # The oldest layout that holds the weights, so that older releases read what they can.
        weights = [w.packed for w in tensors.values() if isinstance(w, QuantizedArray)]
        settings = {
            "quant_method": cls.name,
            "format_version": FORMAT_VERSION,
            "layout_version": max(map(version_of, weights), default=LAYOUT_VERSION),
        }
        return cls(settings | ({} if origin is None else {"origin": origin.settings}))

    def encode(self, path: str, w: QuantizedArray) -> dict[str, Any]:
        return {_PREFIX + part: array for part, array in w.to_stored()[0].items()}

    def notes(self, path: str, w: QuantizedArray) -> dict[str, str]:
        return {join(path, _TILES): json.dumps(w.to_stored()[1])}


def _description(module: Module) -> dict[str, Any]:
    rank = len(module.parts[_TILES].shape) if _TILES in module.parts else 0
    module.require(_TILES, ("uint32",), *[None] * max(rank, 3))
    try:
        description = json.loads(module.parts[_TILES].note or "")
    except (ValueError, RecursionError):
        description = None
    if not isinstance(description, dict):
        raise module.error(_TILES, "has no description in the file's metadata")
    return description
