"""`quantize_function`: quantizes any model, by tracing how it uses its parameters."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from jquant.array import QuantizedArray
from jquant.nn import uses
from jquant.nn.interpreter import interpret, is_array
from jquant.nn.layout import Layout
from jquant.nn.packed_calls import call_packed, check_fit
from jquant.nn.report import Report, warn_if_mostly_dense
from jquant.nn.rounder import Rounder, sharding_of, spread
from jquant.nn.training import is_quantized
from jquant.nn.views import FLOATS, Parameter, View
from jquant.packed import meshes
from jquant.packed.checks import EncodingName
from jquant.quantization.recipe import Recipe, Role
from jquant.quantization.rounding import GroupSize, settle_scheme

_LEFT_OUT = "is left out by the arguments"


@dataclasses.dataclass(frozen=True, eq=False)
class QuantizedFunction:
    """The `apply` of `jquant.quantize_function`. `report` says what was quantized, and why."""

    fn: Callable[..., Any]
    report: Report
    _packed: Mapping[Any, Parameter] = dataclasses.field(repr=False)  # By key path.

    def __call__(self, params: Any, /, *args: Any, **kwargs: Any) -> Any:
        """``fn(params, *args, **kwargs)``. Each call traces `fn`, so put it under `jax.jit`."""
        return call_packed(self.fn, self._map(View.of, params), *args, **kwargs)

    def dequantize(self, params: Any) -> Any:
        """`params` as `fn` takes them: dense, in their first shapes and types."""

        def dense(parameter: Parameter, weight: QuantizedArray) -> jax.Array:
            assert parameter.layout is not None
            matrices = meshes.replicated(weight.dequantize(parameter.dense.dtype))
            return parameter.layout.restore(matrices)

        return self._map(dense, params)

    def _map(self, f: Callable[[Parameter, QuantizedArray], Any], params: Any) -> Any:
        def visit(keys: Any, leaf: Any) -> Any:
            if not is_quantized(leaf):
                return leaf
            if (parameter := self._packed.get(keys)) is None:
                reason = self.report.dense.get(_name(keys), "was not among the parameters")
                raise ValueError(f"{_name(keys)} must be dense: it {reason}.")
            return f(parameter, check_fit(parameter, leaf))

        return jax.tree.map_with_path(visit, params, is_leaf=is_quantized)


def quantize_function(
    fn: Callable[..., Any],
    params: Any,
    *example_args: Any,
    bits: int | None = None,
    group_size: GroupSize = "auto",
    symmetric: bool = False,
    encoding: EncodingName = "int",
    embedding_bits: int | Literal["auto"] | None = "auto",
    where: Callable[[str, Any], bool] | None = None,
    shardings: Any = None,
    weights: Mapping[str, QuantizedArray] | None = None,
) -> tuple[QuantizedFunction, Any]:
    """Quantizes each matrix that `fn` uses only in products, grouped products and row look-ups.

    Args:
        fn: Any function ``fn(params, *args)`` that JAX can trace.
        params: A pytree, which is not changed. A `jax.ShapeDtypeStruct` gives an abstract weight. A
            `QuantizedArray` is kept, and stands for a dense array of its shape and dtype.
        example_args: For one call. Only the shapes and types of their arrays matter.
        bits, group_size, symmetric, encoding: As for `jquant.quantize`.
        embedding_bits: For tables whose rows are looked up: integers of this width, or dense for
            None. By default they are quantized as the rest.
        where: Takes a matrix's path, such as ``"blocks.0.up"``, and the array. False leaves it.
        shardings: A pytree of `NamedSharding`s or None, shaped as `params` or a prefix of it, with
            specs over the dense parameters' axes. By default each parameter keeps its own.
        weights: By path, weights ``[..., out, in]`` to take in place of rounding those parameters.

    Returns:
        ``(apply, quantized)``. ``apply(quantized, *args)`` is `fn` on the kernels, for arguments of
        any shape, and ``apply.report`` says why each dense parameter stayed so.
    """
    bits = settle_scheme(encoding, bits, group_size)[0]
    table_bits = None if embedding_bits == "auto" else embedding_bits
    recipe = Recipe(bits, table_bits, group_size, symmetric, encoding=encoding).for_inputs(())
    with_keys, tree = jax.tree.flatten_with_path(params, is_leaf=is_quantized)
    keys, leaves = [key for key, _ in with_keys], [leaf for _, leaf in with_keys]
    names, placements = list(map(_name, keys)), _placements(shardings, tree, leaves)
    ready = _ready_weights(weights or {}, names, leaves)

    report, candidates = Report({}, {}, {}), {}
    for i, (name, leaf) in enumerate(zip(names, leaves, strict=True)):
        if not _has_floats(leaf):
            continue
        report.sizes[name] = math.prod(leaf.shape)
        if sum(size > 1 for size in leaf.shape) < 2 or 0 in leaf.shape:
            report.dense[name] = "is not a matrix"
        elif leaf.dtype.name not in FLOATS:
            report.dense[name] = f"is {leaf.dtype}"
        elif i not in ready and where is not None and not where(name, leaf):
            report.dense[name] = _LEFT_OUT
        else:
            candidates[i] = Parameter(name, _dense_type(leaf, placements[i]))

    types = [
        _dense_type(leaf, placed) if is_array(leaf) or is_quantized(leaf) else leaf
        for leaf, placed in zip(leaves, placements, strict=True)
    ]
    seen = [View.of(candidates[i]) if i in candidates else leaf for i, leaf in enumerate(types)]
    survey = _Survey.of(fn, jax.tree.unflatten(tree, seen), *example_args)

    rounder, packed = Rounder(recipe), {}
    for i, parameter in candidates.items():
        name, kinds = parameter.name, survey.kinds.get(parameter, set())
        is_table = uses.LOOK_UPS in kinds and embedding_bits != "auto"
        role: Role = "embedding" if is_table else "linear"
        if reason := survey.why_dense(parameter):
            report.dense[name] = reason
        elif i not in ready and recipe.scheme_for(role) is None:
            report.dense[name] = _LEFT_OUT
        else:
            layout = survey.layouts[parameter][0]
            packed[keys[i]] = parameter = dataclasses.replace(parameter, layout=layout)
            report.quantized[name] = f"is used in {' and '.join(sorted(kinds, reverse=True))}"
            # Only a grouped product leaves each matrix of a stack on its own device.
            place = layout, placements[i], int(kinds == {uses.GROUPED})
            if i in ready:
                _check_own_axes(name, leaves[i], layout)
                weight = spread(name, check_fit(parameter, ready[i]), *place)
            else:
                weight = rounder.round(name, leaves[i], role, *place)
            leaves[i] = weight.mT if layout.inputs_come_first else weight

    for i, leaf in enumerate(leaves):
        if i in ready and keys[i] not in packed:
            raise ValueError(
                f"{names[i]} is given quantized, but it {report.dense[names[i]]}. Pass it dense."
            )
        if is_array(leaf) and placements[i] not in (None, sharding_of(leaf)):
            leaves[i] = meshes.place(leaf, placements[i])
    warn_if_mostly_dense(
        sum(report.sizes[name] for name in report.quantized),
        sum(report.sizes[name] for name, reason in report.dense.items() if reason != _LEFT_OUT),
        str(report),
    )
    return QuantizedFunction(fn, report, packed), jax.tree.unflatten(tree, leaves)


@dataclasses.dataclass
class _Survey:
    """How one trace uses each parameter. Layouts come with the line that first needed them."""

    layouts: dict[Parameter, tuple[Layout, str]] = dataclasses.field(default_factory=dict)
    kinds: dict[Parameter, set[str]] = dataclasses.field(default_factory=dict)
    reasons: dict[Parameter, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, fn: Callable[..., Any], *args: Any) -> "_Survey":
        survey = cls()
        leaves, tree = jax.tree.flatten(args, is_leaf=lambda leaf: isinstance(leaf, View))

        def trace(arrays: dict[int, Any]) -> None:
            interpret(
                survey,
                fn,
                *jax.tree.unflatten(tree, [arrays.get(i, x) for i, x in enumerate(leaves)]),
            )

        jax.eval_shape(trace, {i: leaf for i, leaf in enumerate(leaves) if is_array(leaf)})
        return survey

    def served(self, use: uses.Use, line: str) -> None:
        parameter = use.view.parameter
        self.kinds.setdefault(parameter, set()).add(use.kind)
        layout, first = self.layouts.setdefault(parameter, (use.layout, line))
        if layout != use.layout:
            self.needs_dense(
                parameter, f"is read along some axes at {first}, and along others", line
            )

    def needs_dense(self, parameter: Parameter, reason: str, line: str) -> None:
        self.reasons.setdefault(parameter, f"{reason} at {line}" if line else reason)

    def why_dense(self, parameter: Parameter) -> str | None:
        if parameter in self.reasons:
            return self.reasons[parameter]
        if parameter not in self.kinds:
            return "is not used by the example call"
        if self.kinds[parameter] == {uses.SINGLE_ROWS}:
            return "is only read one row at a time, as a stack of biases is"
        return None


def _name(keys: Any) -> str:
    return jax.tree_util.keystr(keys, simple=True, separator=".") or "params"


def _placements(shardings: Any, tree: Any, leaves: list[Any]) -> list[Any]:
    """Each leaf's `NamedSharding`, or None."""
    places = tree.unflatten(range(len(leaves)))
    given: dict[int, Any] = {}

    def note(sharding: Any, part: Any) -> None:
        if sharding is not None and not isinstance(sharding, NamedSharding):
            raise TypeError(
                f"shardings must hold NamedSharding(mesh, spec) or None; got {sharding!r}."
            )
        given.update(dict.fromkeys(jax.tree.leaves(part), sharding))

    jax.tree.map(note, shardings, places, is_leaf=lambda node: node is None)
    return [given[i] or sharding_of(leaf) for i, leaf in enumerate(leaves)]


def _ready_weights(
    weights: Mapping[str, QuantizedArray], names: list[str], leaves: list[Any]
) -> dict[int, QuantizedArray]:
    """The weights that need no rounding, by the place of their leaf."""
    for name, weight in weights.items():
        if name not in names:
            raise ValueError(
                f"weights names {name!r}, which is no path of params, such as {names[:3]}."
            )
        if not is_quantized(weight):
            raise TypeError(
                f"weights[{name!r}] must be a QuantizedArray; got {type(weight).__name__}."
            )
    pairs = enumerate(zip(names, leaves, strict=True))
    return {i: w for i, (name, leaf) in pairs if is_quantized(w := weights.get(name, leaf))}


def _has_floats(leaf: Any) -> bool:
    return is_quantized(leaf) or (is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact))


def _check_own_axes(name: str, leaf: Any, layout: Layout) -> None:
    """A weight in `params` stands for its own values, so it must be summed along its inputs."""
    if is_quantized(leaf):
        sides = ([-1], [-2]) if leaf.packed.transposed else ([-2], [-1])
        if Layout.of_axes(leaf.shape, *sides).simplified() != layout:
            raise ValueError(
                f"{name} is given quantized, but is read along other axes than it was packed for. "
                "For a kernel [in, out], pass w.T."
            )


def _dense_type(leaf: Any, placed: NamedSharding | None) -> jax.ShapeDtypeStruct:
    """What `fn` is traced with. Only a split over explicit axes is part of an array's type."""
    typed = None
    if placed is not None and (mesh := placed.mesh).explicit_axes:
        spec = meshes.spec_of(meshes.axes_by_dimension(placed.spec, leaf.ndim), mesh.explicit_axes)
        typed = NamedSharding(mesh.abstract_mesh, spec) if any(spec) else None
    dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
    is_weak = getattr(leaf, "weak_type", False)
    return jax.ShapeDtypeStruct(leaf.shape, dtype, sharding=typed, weak_type=is_weak)
