"""GPTQ's stored zero points, in their three dialects.

Version 2 stores a zero point itself, and version 1 stores it minus one. GPTQModel subtracts from
whole words, so a zero point of 0 borrows from the next field and the carry gives it back; only at
3 bits does it work field by field. Before 7.0 it subtracted other constants at 3 bits.
"""

import numpy as np

from jquant.formats import bitstream

_ONES = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}  # A 1 in each field of a word.
_OLD_3BIT_OFFSETS = (0x24924924, 0x92492492, 0x49249249)
_OLD_3BIT_SYMMETRIC = (0x00000000, 0xB6DB6DB7, 0x49249249)
_NEW_3BIT_SYMMETRIC = (0xDB6DB6DB, 0xB6DB6DB6, 0x6DB6DB6D)


def decode_v1(words: np.ndarray, bits: int, count: int, old_gptqmodel: bool) -> np.ndarray:
    """The zero points ``[groups, count]`` in version 1 words."""
    words = words.view(np.uint32)
    if bits != 3:
        return bitstream.unpack(words + np.uint32(_ONES[bits]), bits, count)
    # A symmetric module shows its own dialect, whatever the settings say of its writer.
    if (words == _repeated(_OLD_3BIT_SYMMETRIC, words)).all() or (
        old_gptqmodel and not (words == _repeated(_NEW_3BIT_SYMMETRIC, words)).all()
    ):
        return bitstream.unpack(words + _repeated(_OLD_3BIT_OFFSETS, words), bits, count)
    return (bitstream.unpack(words, bits, count) + 1) % 8


def encode_v1(zeros: np.ndarray, bits: int) -> np.ndarray:
    """The words that GPTQModel 7 writes for these zero points."""
    if bits == 3:
        return bitstream.pack((zeros + 7) % 8, bits)
    return (bitstream.pack(zeros, bits).view(np.uint32) - np.uint32(_ONES[bits])).view(np.int32)


def _repeated(pattern: tuple[int, ...], words: np.ndarray) -> np.ndarray:
    return np.resize(np.array(pattern, np.uint32), words.shape[-1])
