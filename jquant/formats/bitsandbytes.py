"""bitsandbytes' NF4. It flattens the matrix, so a block of weights may straddle two rows.

    weight                                 any      [N * K / 2 bytes, 1]  the high nibble first
    weight.absmax                          float32  [blocks]              the scales
    weight.quant_map                       float32  [16]                  the levels
    weight.quant_state.bitsandbytes__nf4   uint8    JSON with the shape and the block size

With double quantization ``absmax`` is uint8, and block `j` has the scale
``nested_quant_map[absmax[j]] * nested_absmax[j // nested_blocksize] + nested_offset``.
"""

import json
import math
import re
from typing import NamedTuple

import jax
import numpy as np

from jquant.array import QuantizedArray
from jquant.formats import byte_codes
from jquant.formats import settings as read
from jquant.formats.base import Format
from jquant.formats.module import SCALES, STACKED, WEIGHT, Geometry, Module
from jquant.formats.settings import Settings
from pallas_kernels import NF4_LEVELS, cdiv, next_power_of_2

_ABSMAX, _LEVELS = "weight.absmax", "weight.quant_map"
_NESTED_ABSMAX, _NESTED_LEVELS = "weight.nested_absmax", "weight.nested_quant_map"
_STATE = "weight.quant_state.bitsandbytes__nf4"
_NAME = re.compile(r"(?:(.*)\.)?(weight\.(?:(?:nested_)?(?:absmax|quant_map)|quant_state\.\w+))")

_STORAGE = ("uint8", "int8", *SCALES)  # What ``bnb_4bit_quant_storage`` may view the bytes as.
_STATE_BYTES = 2**16


class _State(NamedTuple):
    n: int
    k: int
    block: int
    nested_block: int | None
    nested_offset: float

    @property
    def group_size(self) -> int:
        """The most inputs that lie in one block, in every row."""
        return math.gcd(self.k, self.block)


class BitsAndBytes(Format):
    name = "bitsandbytes"
    parts = (_ABSMAX, _LEVELS, _STATE, _NESTED_ABSMAX, _NESTED_LEVELS)
    shares_weight_name = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if read.flag(settings, "load_in_8bit") or read.flag(settings, "_load_in_8bit"):
            raise read.unsupported("bitsandbytes' 'load_in_8bit'")
        read.choice(settings, "bnb_4bit_quant_type", "nf4")
        # Only the types of these matter: the tensors show the same.
        read.flag(settings, "load_in_4bit")
        read.flag(settings, "bnb_4bit_use_double_quant")
        read.word(settings, "bnb_4bit_quant_storage")
        read.strings(settings, "llm_int8_skip_modules")

    def locate(self, name: str) -> tuple[str, str] | None:
        match = _NAME.fullmatch(name)
        return (match[1] or "", match[2]) if match else None

    def describe(self, module: Module) -> Geometry:
        """The shape is in the data of the state. Where that is not at hand, it is one column."""
        module.allow_only((WEIGHT, *self.parts), "NF4, the only bitsandbytes type supported")
        module.require(WEIGHT, _STORAGE, None, 1)
        module.require(_LEVELS, SCALES, len(NF4_LEVELS))
        module.require(_STATE, ("uint8",), None)
        if not module.parts[_STATE].is_readable:
            (blocks,) = module.require(_ABSMAX, (*SCALES, "uint8"), None)
            count = 2 * module.parts[WEIGHT].nbytes
            block = next_power_of_2(cdiv(count, blocks))  # It is a power of two.
            return Geometry(count, 1, 4, block, encoding="nf4")
        state = _read_state(module)
        _check_sizes(module, state)
        return Geometry(state.n, state.k, 4, state.group_size, encoding="nf4")

    def decode(self, module: Module) -> QuantizedArray:
        if not np.array_equal(module.read(_LEVELS), NF4_LEVELS):
            raise module.error(_LEVELS, "holds other levels than NF4's, which is not supported")
        state = _read_state(module)
        n, k, size = state.n, state.k, state.group_size
        scales = _read_scales(module, state)
        if size != state.block:
            scales = scales[np.arange(n * k // size) // (state.block // size)]
        scales, stored = scales.reshape(n, -1), module.read(WEIGHT).view(np.uint8).ravel()
        if k % 2:  # Every other row starts in the middle of a byte.
            codes = np.stack([stored >> 4, stored & 15], axis=1).ravel()[: n * k].reshape(n, k)
            return QuantizedArray.from_codes(codes, scales, encoding="nf4", group_size=size)
        words = _swap_nibbles(byte_codes.as_words(stored.reshape(n, -1)))
        return QuantizedArray.from_words(
            words, scales, in_features=k, encoding="nf4", group_size=size
        )


@jax.jit
def _swap_nibbles(words: jax.Array) -> jax.Array:
    low = np.uint32(0x0F0F0F0F)
    return (words >> 4 & low) | (words & low) << 4


def _read_state(module: Module) -> _State:
    if module.parts[_STATE].nbytes > _STATE_BYTES:
        raise module.error(_STATE, f"is too large: the limit is {_STATE_BYTES:,} bytes")
    try:
        state = json.loads(module.read(_STATE).tobytes())
    except (ValueError, RecursionError):
        state = None
    if not isinstance(state, dict):
        raise module.error(_STATE, "must hold a JSON object")
    if isinstance(state.get("shape"), list) and len(state["shape"]) > 2:
        raise module.error(WEIGHT, STACKED)
    with module.blaming(_STATE):
        read.choice(state, "quant_type", "nf4")
        if (shape := read.block_shape(state, "shape")) is None:
            raise read.malformed("shape", "given", None)
        block = _positive(state, "blocksize")
        if (
            not {_NESTED_ABSMAX, _NESTED_LEVELS} & module.parts.keys()
            and "nested_offset" not in state
        ):
            return _State(*shape, block, None, 0.0)
        offset = state.get("nested_offset")
        if not isinstance(offset, int | float) or not abs(offset) < 1e38:
            raise read.malformed("nested_offset", "a finite number", offset)
        return _State(*shape, block, _positive(state, "nested_blocksize"), offset)


def _positive(state: Settings, key: str) -> int:
    if (value := read.integer(state, key) or 0) < 1:
        raise read.malformed(key, "a positive number", state.get(key))
    return value


def _check_sizes(module: Module, state: _State) -> None:
    count, blocks = state.n * state.k, cdiv(state.n * state.k, state.block)
    if module.parts[WEIGHT].nbytes != cdiv(count, 2):
        raise module.mismatch(WEIGHT, f"the shape [{state.n}, {state.k}] in its quant_state")
    why = f"{count} weights in blocks of {state.block}"
    module.require(_ABSMAX, ("uint8",) if state.nested_block else SCALES, blocks, why=why)
    if state.nested_block:
        module.require(_NESTED_LEVELS, SCALES, 256)
        module.require(_NESTED_ABSMAX, SCALES, cdiv(blocks, state.nested_block))


def _read_scales(module: Module, state: _State) -> np.ndarray:
    """One for each block. Double quantization is undone in float32, as bitsandbytes does."""
    if state.nested_block is None:
        return byte_codes.read_scales(module, _ABSMAX)
    codes = module.read(_ABSMAX)
    levels, factors = (
        byte_codes.read_scales(module, part).astype(np.float32)
        for part in (_NESTED_LEVELS, _NESTED_ABSMAX)
    )
    factors = factors.repeat(min(state.nested_block, len(codes)))[: len(codes)]
    return levels[codes] * factors + np.float32(state.nested_offset)
