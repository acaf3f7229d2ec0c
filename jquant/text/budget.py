"""The time and the memory that one rendering of a chat template may take."""

import math
import re
import string
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, MappingView
from typing import Any

SECONDS = 5
MESSAGES_PER_EXTRA_SECOND = 50  # Some real templates compare every message with every other.
VALUE_CHARACTERS = 2_000_000  # The limit on any one value, and on the output.
INPUT_MULTIPLE = 16  # That limit grows by this many times the size of the template's variables.
TOTAL_MULTIPLE = 64  # All values together may take this many times that limit, in bytes.
INTEGER_BITS = 4096

_COLLECTION = list | tuple | set | Mapping | MappingView

# Filters, tests and string methods that can do far more work than the size of their arguments.
_PADDING = ("center", "ljust", "rjust", "zfill", "batch", "slice")
_SEARCHES = ("trim", "strip", "lstrip", "rstrip", "rfind", "rindex", "rsplit", "rpartition")
_PERCENT_FORMATS = ("format", "odd", "even", "divisibleby")  # Tests use % too.
_SLOW = ("pprint", "striptags", "urlize", "wordwrap")
_OTHERS = ("expandtabs", "groupby", "indent", "join", "replace", "round", "sort", "sum", "tojson")
COSTLY = frozenset((*_PADDING, *_SEARCHES, *_PERCENT_FORMATS, *_SLOW, *_OTHERS, "str.format"))


class Budget:
    """What one rendering has left. Its methods raise OverflowError or TimeoutError."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        # Each collection's size by its id. The collection is held, so that the id is not reused.
        self._sizes: dict[int, tuple[int, Any]] = {}
        self._limit = VALUE_CHARACTERS + INPUT_MULTIPLE * self.size(variables)
        self._bytes = 0
        self._seconds = SECONDS + len(variables["messages"]) // MESSAGES_PER_EXTRA_SECOND
        self._deadline = time.monotonic() + self._seconds

    def size(self, value: Any) -> int:
        """About how many characters `value` has when it is printed."""
        if isinstance(value, str):
            return len(value)
        if isinstance(value, int):
            return value.bit_length() // 3
        if id(value) in self._sizes:
            return self._sizes[id(value)][0]
        if isinstance(value, range):
            return len(value) * (4 + self.size(abs(value.start) + abs(value.stop)))
        if not isinstance(value, _COLLECTION):
            return len(repr(value)) if callable(value) else 8
        items: Any = [*value, *value.values()] if isinstance(value, Mapping) else value
        # Each level of nesting adds a sixteenth, which puts a limit on the depth too.
        total = (16 + 4 * len(items) + sum(map(self.size, items))) * 17 // 16
        self._sizes[id(value)] = total, value
        return total

    def check(self, size: float = 0) -> None:
        """Refuses if time has run out, or if a value of this size would be too large."""
        if size > self._limit:
            raise OverflowError(f"it builds a value over the limit of {self._limit:,} characters")
        if time.monotonic() > self._deadline:
            raise TimeoutError(f"it ran past the limit of {self._seconds} seconds")

    def charge(self, value: Any) -> Any:
        """Counts a value that the template has built, and returns it."""
        if isinstance(value, int):
            _check_bits(value.bit_length())
            self.check()
            return value
        self.check(self.size(value))
        self._bytes += sys.getsizeof(value)
        if isinstance(value, _COLLECTION):  # Its items may be new too.
            self._bytes += 128 * (2 + len(value))
        if self._bytes > (total := TOTAL_MULTIPLE * self._limit):
            raise OverflowError(f"it builds values over the limit of {total:,} bytes in all")
        return value

    def charge_iterator(self, iterator: Iterator[Any], sources: list[Any]) -> Iterator[Any]:
        """An iterator, such as the result of ``map``, counts as the values that it holds on to."""
        self._sizes[id(iterator)] = self.size(self.charge(sources)), iterator
        return iterator

    def check_operator(self, operator: str, left: Any, right: Any) -> None:
        """Refuses an operation whose result would be too large, before it runs."""
        if operator == "*":
            for count, repeated in (left, right), (right, left):
                if isinstance(count, int) and isinstance(repeated, str | list | tuple):
                    self.check(count * self.size(repeated))
        elif operator == "**" and isinstance(left, int) and isinstance(right, int):
            _check_bits((abs(left).bit_length() - 1) * right)
        elif operator == "%" and isinstance(left, str):
            self.check_call("format", (left, right), {})

    def check_call(self, name: str, args: Iterable[Any], kwargs: Mapping[str, Any]) -> None:
        """The same for an operation in `COSTLY`. It applies to the first of `args`."""
        subject, *others = (*args, *(kwargs[key] for key in sorted(kwargs, reverse=True)))
        self.check(self.size(subject))
        self.check(self._estimate(name, subject, others))

    def _estimate(self, name: str, subject: Any, others: list[Any]) -> float:
        """The characters that the operation adds, or a figure that grows as its time does."""
        size, other_size = self.size(subject), sum(map(self.size, others))
        width = other_size + sum(abs(x) for x in others if isinstance(x, int))
        if name in _PADDING:
            return width
        if name in _SEARCHES:
            return size * other_size // 1000
        if name in _SLOW:
            return size * (100 + other_size)
        match name:
            case "expandtabs":
                return subject.count("\t") * width
            case "indent":
                return (1 + len(str(subject).splitlines())) * width
            case "tojson":
                return (1 + size // 4) * width
            case "join":
                return len(subject) * other_size
            case "replace":  # Keywords come in reverse order, which is old, new, count.
                return str(subject).count(str(others[0])) * self.size(others[1])
            case "round":
                return width**2
            case "sort" | "groupby":
                return size * str(others).count(",") + len(subject) * other_size // 16
            case "sum":
                return len(subject) * size // 256
            case "str.format":
                specs = [spec or "" for _, _, spec, _ in string.Formatter().parse(subject)]
                return len(specs) * other_size + _field_widths(specs)
        specs = re.findall(r"[%)]([-+ #_^.*\d]*)", str(subject))
        return str(subject).count("%") * other_size + _field_widths(specs)


def _check_bits(bits: int) -> None:
    if bits > INTEGER_BITS:
        raise OverflowError(f"it builds an integer over the limit of {INTEGER_BITS} bits")


def _field_widths(specs: list[str]) -> float:
    """The widths in format specifications. One that an argument gives counts as too large."""
    if any(re.search(r"\{|\*(?![<>^=])", spec) for spec in specs):
        return math.inf
    return sum(map(float, re.findall(r"\d+", " ".join(specs))))
