"""Little-endian bit streams of 32-bit words along the last axis, in NumPy.

Field ``i`` is bits ``i * bits`` to ``(i + 1) * bits - 1``, counted from the lowest bit of the first
word. Eight fields of any width fill ``bits`` whole bytes, so the code works on chunks of eight.
"""

import numpy as np


def count_words(fields: int, bits: int) -> int:
    return -(-fields * bits // 32)


def pack(fields: np.ndarray, bits: int) -> np.ndarray:
    """The int32 words that hold `fields`, each below ``2**bits``. Spare bits are 0."""
    chunks = _chunks(fields.astype(np.uint8, copy=False), 8, multiple=32)
    stream = np.zeros((*chunks.shape[:-1], bits), np.uint8)
    for i in range(8):
        byte, shift = divmod(i * bits, 8)
        stream[..., byte] |= chunks[..., i] << shift
        if shift + bits > 8:
            stream[..., byte + 1] |= chunks[..., i] >> (8 - shift)
    words = stream.reshape(*fields.shape[:-1], -1).view("<i4")
    return words[..., : count_words(fields.shape[-1], bits)]


def unpack(words: np.ndarray, bits: int, count: int) -> np.ndarray:
    """The first `count` fields of `words`, as uint8."""
    chunks = _chunks(np.ascontiguousarray(words).view(np.uint8), bits, multiple=bits)
    fields = np.empty((*chunks.shape[:-1], 8), np.uint8)
    for i in range(8):
        byte, shift = divmod(i * bits, 8)
        field = chunks[..., byte] >> shift
        if shift + bits > 8:
            field |= chunks[..., byte + 1] << (8 - shift)
        fields[..., i] = field & (2**bits - 1)
    return fields.reshape(*words.shape[:-1], -1)[..., :count]


def _chunks(x: np.ndarray, size: int, multiple: int) -> np.ndarray:
    """Pads the last axis to a multiple of `multiple`, and cuts it into chunks of `size`."""
    if spare := -x.shape[-1] % multiple:
        x = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, spare)])
    return x.reshape(*x.shape[:-1], -1, size)
