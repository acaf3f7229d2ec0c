"""What a writer must know of all the weights before it writes the first."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jquant.array import Codes, QuantizedArray
from jquant.packed.packing import count_groups

HEAD = "lm_head"
# The encodings besides integers that compressed-tensors holds. GPTQ, AWQ and Marlin hold none.
PORTABLE_FLOATS = ("fp8", "nvfp4", "mxfp4")


class HostCodes(NamedTuple):
    """`jquant.array.Codes` in NumPy. `g_idx` is an array even without act-order."""

    codes: np.ndarray
    scales: np.ndarray
    zeros: np.ndarray
    g_idx: np.ndarray


def host_codes(w: QuantizedArray, float16: bool = False) -> HostCodes:
    """With `float16`, a group of zeros gets another scale if its own is not exactly a float16."""
    codes, scales, zeros, g_idx = Codes(*w.to_codes())
    groups = _consecutive(codes.shape[1], w.group_size) if g_idx is None else g_idx
    host = HostCodes._make(map(np.asarray, (codes, scales, zeros, groups.astype(np.int32))))
    if not float16 or (fits := _is_float16(host.scales)).all():
        return host
    rows, inputs = np.nonzero(~fits[:, host.g_idx] & (host.codes != host.zeros[:, host.g_idx]))
    free = ~fits & np.isfinite(host.scales)
    free[rows, host.g_idx[inputs]] = False
    # Such a group also gets the middle zero point, since GPTQ version 1 cannot store one of 0.
    middle = np.uint8(2 ** (w.bits - 1))
    return HostCodes(
        np.where(free[:, host.g_idx], middle, host.codes),
        np.where(free, np.ones((), host.scales.dtype), host.scales),
        np.where(free, middle, host.zeros),
        host.g_idx,
    )


def is_embedding(path: str) -> bool:
    """Whether a module is an embedding, going by its name: a checkpoint records no classes."""
    name = path.rpartition(".")[2]
    return bool(re.search(r"embed(?!_out|.*proj)|(^|_)emb$|^(wte|wpe|shared)$", name))


def is_transposed_embedding(name: str, tensor: Any) -> bool:
    """Whether this is an embedding as GPTQModel quantizes it, in groups along the vocabulary."""
    quantized = isinstance(tensor, QuantizedArray) and is_embedding(name.removesuffix(".weight"))
    return quantized and tensor.packed.transposed and tensor.ndim == 2


@dataclasses.dataclass(frozen=True)
class Traits:
    """The facts about one weight that decide which formats can hold it."""

    path: str
    n: int
    k: int
    bits: int
    group_size: int | None
    symmetric: bool
    act_order: bool
    even_groups: bool  # Every group has as many inputs as it would without act-order.
    zero_range: tuple[int, int]
    scales_fit: bool  # False if the format needs float16 and some scale is not exactly one.
    transposed: bool

    @property
    def groups(self) -> int:
        return count_groups(self.k, self.group_size)

    def require(self, holds: bool, format: str, need: str) -> None:
        """Raises unless `holds`. `need` says what the format needs, and what it got."""
        if not holds:
            raise does_not_fit(f"{self.path!r} [{self.n}, {self.k}]", format, need)

    def require_scales_and_zeros(self, format: str) -> None:
        """Checks that the zero points fit their fields, and the scales their type."""
        largest, found = 2**self.bits - 1, self.zero_range[1]
        self.require(found <= largest, format, f"zero points up to {largest}; got {found}")
        self.require(
            self.scales_fit,
            format,
            "float16 scales, and rounding these would change the weight (compressed-tensors "
            "keeps any scales)",
        )


@dataclasses.dataclass(frozen=True)
class Survey:
    """The integer modules, the paths of the dense linear layers, and the other weights by path.

    `stacks` has the paths of those weights, of any encoding, that are stacks.
    """

    quantized: list[Traits]
    dense: list[str]
    floats: dict[str, QuantizedArray]
    stacks: set[str]

    def shared_group_size(self, format: str) -> int:
        """The one group size, or -1, that describes every module."""
        sizes = [traits.group_size for traits in self.quantized]
        split = [traits.group_size for traits in self.quantized if traits.groups > 1]
        size = split[0] if split else sizes[0] if len(set(sizes)) == 1 else None
        for traits in self.quantized:
            same = traits.group_size == size or traits.groups == 1 == count_groups(traits.k, size)
            traits.require(
                same, format, f"one group size throughout; got {traits.group_size} beside {size}"
            )
        return size or -1


def does_not_fit(what: str, format: str, need: str) -> ValueError:
    return ValueError(
        f"{what} does not fit the {format} format, which needs {need}. The jquant format holds "
        "every weight."
    )


def survey(
    tensors: Mapping[str, Any],
    format: str,
    float16: bool = False,
    encodings: Sequence[str] = (),
    holds_stacks: bool = False,
) -> Survey:
    """`float16` says that the format's scales have that type. It holds integers and `encodings`."""
    quantized, dense, floats, stacks = [], [], {}, set()
    for name, value in tensors.items():
        path, _, part = name.rpartition(".")
        if isinstance(value, QuantizedArray):
            if value.ndim > 2:
                _check_stack(name, value, format, holds_stacks)
                stacks.add(path := name.removesuffix(".weight"))
            elif part != "weight":
                raise does_not_fit(
                    repr(name), format, "quantized tensors' names to end in '.weight'"
                )
            transposed = value.packed.check_intact().transposed
            if transposed and not is_embedding(path):
                raise does_not_fit(
                    repr(name), format, "weights as [out, in], not transposed: pass w.T"
                )
            if value.encoding == "int":
                quantized.append(_traits(path, value, float16, transposed))
            elif value.encoding in encodings:
                floats[path] = value
            else:
                raise _wrong_encoding(repr(path), format, value.encoding, encodings)
        elif part == "weight" and value.ndim == 2 and not is_embedding(path):
            dense.append(path)
    return Survey(quantized, dense, floats, stacks)


def _check_stack(name: str, w: QuantizedArray, format: str, holds_stacks: bool) -> None:
    what = f"The stack {name!r} {list(w.shape)}"
    if not holds_stacks:
        raise does_not_fit(
            what, format, "a module for each matrix: save each w[i] under its own name"
        )
    if w.ndim > 3:
        raise does_not_fit(what, format, "stacks to be [experts, out, in]")


def _wrong_encoding(what: str, format: str, encoding: str, held: Sequence[str]) -> ValueError:
    need = f"the encoding {' or '.join(['int', *held])}; got {encoding}"
    other = " (compressed-tensors holds it)" * (encoding in PORTABLE_FLOATS)
    return does_not_fit(what, format, need + other)


def _traits(path: str, w: QuantizedArray, float16: bool, transposed: bool) -> Traits:
    if w.ndim > 2:
        each = [_traits(path, w[i], float16, transposed) for i in range(len(w))]
        lows, highs = zip(*(traits.zero_range for traits in each), strict=True)
        return dataclasses.replace(
            each[0],
            symmetric=all(traits.symmetric for traits in each),
            act_order=any(traits.act_order for traits in each),
            even_groups=all(traits.even_groups for traits in each),
            zero_range=(min(lows), max(highs)),
            scales_fit=all(traits.scales_fit for traits in each),
        )
    codes, scales, zeros, g_idx = host_codes(w, float16)
    consecutive = _consecutive(codes.shape[1], w.group_size)
    return Traits(
        path=path,
        n=codes.shape[0],
        k=codes.shape[1],
        bits=w.bits,
        group_size=w.group_size,
        symmetric=bool((zeros == 2 ** (w.bits - 1)).all()),
        act_order=not np.array_equal(g_idx, consecutive),
        even_groups=np.array_equal(np.sort(g_idx), consecutive),
        zero_range=(int(zeros.min()), int(zeros.max())),
        scales_fit=not float16 or bool(_is_float16(scales).all()),
        transposed=transposed,
    )


def _is_float16(scales: np.ndarray) -> np.ndarray:
    exact = scales.astype(np.float32)
    with np.errstate(over="ignore"):
        return (exact.astype(np.float16) == exact) | np.isnan(exact)


def _consecutive(k: int, group_size: int | None) -> np.ndarray:
    return np.arange(k, dtype=np.int32) // min(group_size or k, k)
