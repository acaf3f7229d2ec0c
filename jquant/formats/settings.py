"""Typed values out of quantization settings, however a tool or a person spelled them."""

import re
import reprlib
from collections.abc import Mapping
from typing import Any

from jquant.formats.messages import printable
from pallas_kernels import BITS

Settings = Mapping[str, Any]

SUPPORTED = (
    "jquant reads integer weights of 2, 3, 4 or 8 bits, and FP8 (E4M3), NVFP4, MXFP4 and NF4 "
    "weights, in these formats: gptq, gptq_v2, marlin, awq (gemm), compressed-tensors, auto-round, "
    "fp8, mxfp4, modelopt, bitsandbytes (nf4) and jquant."
)


def unsupported(found: str) -> ValueError:
    return ValueError(f"{found} is not supported. {SUPPORTED}")


def malformed(key: str, wanted: str, value: Any) -> ValueError:
    return ValueError(f"The setting {key!r} must be {wanted}; got {reprlib.repr(value)}.")


def first_key(settings: Settings, *keys: str) -> str | None:
    """The first of `keys` that is set and not null."""
    return next((key for key in keys if settings.get(key) is not None), None)


def word(settings: Settings, *keys: str, default: str = "") -> str:
    """A name, in lower case."""
    if (key := first_key(settings, *keys)) is None:
        return default
    if not isinstance(settings[key], str):
        raise malformed(key, "a string", settings[key])
    return str(settings[key]).strip().lower()


def flag(settings: Settings, key: str, default: bool = False) -> bool:
    if (value := settings.get(key)) is None:
        return default
    text = str(value).strip().lower()
    if text not in ("true", "false", "1", "0"):
        raise malformed(key, "true or false", value)
    return text in ("true", "1")


def integer(settings: Settings, *keys: str) -> int | None:
    if (key := first_key(settings, *keys)) is None:
        return None
    match = re.fullmatch(r"(-?[0-9]{1,9})(\.0*)?", str(settings[key]).strip())
    if match is None:
        raise malformed(key, "a whole number of at most nine digits", settings[key])
    return int(match[1])


def table(settings: Settings, key: str) -> Settings:
    """A nested object; empty if it is absent."""
    value = settings.get(key) or {}
    if not isinstance(value, Mapping):
        raise malformed(key, "an object", value)
    return value


def strings(settings: Settings, key: str) -> list[str]:
    """A list of strings; a lone string counts as a list of one."""
    value = settings.get(key) or []
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) for item in values):
        raise malformed(key, "a list of strings", value)
    return values


def bits(settings: Settings) -> int | None:
    value = integer(settings, "bits", "w_bit", "wbits", "num_bits")
    if value is not None and value not in BITS:
        raise unsupported(f"A width of {value} bits")
    return value


def is_dense(settings: Settings) -> bool:
    """AutoRound marks a layer that it did not quantize with 16 bits or more."""
    return (integer(settings, "bits") or 0) >= 16


def group_size(settings: Settings) -> int | None:
    """The group size as files spell it: -1 for a whole row, and None if it is not given."""
    value = integer(settings, "group_size", "q_group_size")
    if value is not None and value < 1 and value != -1:
        raise malformed("group_size", "positive, or -1 for one group per row", value)
    return value


def block_shape(settings: Settings, key: str) -> tuple[int, int] | None:
    """The outputs and inputs that share a scale, given as a list or as in "128x128"."""
    if (value := settings.get(key)) is None:
        return None
    items = value.split("x") if isinstance(value, str) else value
    if isinstance(items, list | tuple) and len(items) == 2:
        rows, columns = (integer({key: item}, key) or 0 for item in items)
        if rows > 0 and columns > 0:
            return rows, columns
    raise malformed(key, "two positive numbers, for outputs and inputs", value)


def choice(settings: Settings, key: str, *supported: str) -> str:
    """One of the `supported` names; the first if the key is absent."""
    if (value := word(settings, key, default=supported[0])) not in supported:
        raise unsupported(f"The {key} {value!r}")
    return value


def regex(pattern: str) -> re.Pattern[str]:
    """A pattern for modules' paths, compiled once: settings may hold more than `re` caches."""
    try:
        return re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(
            f"The settings' pattern {reprlib.repr(pattern)} is not a regular expression: "
            f"{printable(str(error))}."
        ) from None
