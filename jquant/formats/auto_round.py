"""AutoRound's settings. Its tensors are GPTQ's or AWQ's, as ``packing_format`` says."""

import re
from typing import Any

from jquant.formats import settings as read
from jquant.formats.settings import Settings

_V1 = {"quant_method": "gptq", "format": "gptq"}
_V2 = {"quant_method": "gptq", "format": "gptq_v2"}
_AWQ = {"quant_method": "awq"}
_PACKINGS = {
    "auto_round:auto_gptq": _V1,
    "auto_round:gptq": _V1,
    "auto": _V1,
    "auto_round": _V2,
    "auto_round:gptqmodel": _V2,
    "auto_round:auto_awq": _AWQ,
    "auto_round:awq": _AWQ,
}


def translate(settings: Settings) -> dict[str, Any]:
    """The same settings as GPTQModel would write them."""
    packing = read.word(settings, "packing_format", default="auto")
    if packing not in _PACKINGS:
        raise read.unsupported(f"AutoRound's packing_format {packing!r}")
    # A key is a module's path, or else a pattern to search for in paths. A path beats a pattern,
    # and the first pattern beats the others.
    extra = read.table(settings, "extra_config")
    paths, patterns = {}, {}
    for key in extra:
        if not read.is_dense(layer := read.table(extra, key)):
            paths[f"+:{re.escape(key)}$"] = _scheme(layer)
            if layer and _is_regex(f".*(?:{key})"):
                patterns[f"+:.*(?:{key})"] = _scheme(layer)
    # With 16 bits at the top, only the layers in extra_config are quantized.
    common = _scheme({**settings, "bits": None} if read.is_dense(settings) else settings)
    return _PACKINGS[packing] | common | {"dynamic": paths | patterns}


def _scheme(settings: Settings) -> dict[str, Any]:
    return {k: settings[k] for k in ("bits", "group_size", "sym") if settings.get(k) is not None}


def _is_regex(pattern: str) -> bool:
    """AutoRound skips a key that does not compile."""
    try:
        read.regex(pattern)
    except ValueError:
        return False
    return True
