"""Calls a function that was written for dense parameters on packed ones, or refuses by name."""

from collections.abc import Callable
from typing import Any, NoReturn

from jquant.array import QuantizedArray
from jquant.nn.interpreter import interpret
from jquant.nn.uses import Use
from jquant.nn.views import Parameter


def call_packed(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """``fn(*args, **kwargs)``, where `View`s of packed weights stand for dense arrays."""
    return interpret(_Guard(), lambda args, kwargs: fn(*args, **kwargs), args, kwargs)


def check_fit(parameter: Parameter, weight: QuantizedArray) -> QuantizedArray:
    """`weight` as ``[..., out, in]``, if it has the shape that the parameter's uses need."""
    assert parameter.layout is not None
    weight = weight.mT if weight.packed.check_intact().transposed else weight
    got, wanted = weight.shape, parameter.layout.packed_shape
    if got[-2:] != wanted[-2:] or [n for n in got if n > 1] != [n for n in wanted if n > 1]:
        raise ValueError(
            f"{parameter.name} is used as a weight {list(wanted)}, which is [..., out, in], but "
            f"the QuantizedArray given for it was packed as {list(got)}."
        )
    return weight


class _Guard:
    def served(self, use: Use, line: str) -> None:
        if use.layout != use.view.parameter.layout:
            self.needs_dense(
                use.view.parameter, "is read along other axes than it was packed for", line
            )

    def needs_dense(self, parameter: Parameter, reason: str, line: str) -> NoReturn:
        raise ValueError(
            f"{parameter.name} is quantized, but in this call it {reason}"
            f"{f' at {line}' if line else ''}. Leave it dense with `where`."
        )
