"""Runs a function's jaxpr with `View`s in place of some parameters.

The same walk finds how parameters are used, with views that hold no weight, and later runs the
function on packed weights. An equation that touches no view is bound as it is.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal
from jax.sharding import NamedSharding

from jquant.models.parallel import with_automatic_axes
from jquant.nn.layout import size_of
from jquant.nn.uses import Use, find_use
from jquant.nn.views import VIEW_RULES, NoKernel, Parameter, View, result_type
from jquant.packed import meshes
from pallas_kernels import is_traced

Values = list[Any]  # Arrays and views.


class Observer(Protocol):
    """Is told of each use, with the line of source that made it. It may raise."""

    def served(self, use: Use, line: str) -> None: ...

    def needs_dense(self, parameter: Parameter, reason: str, line: str) -> None: ...


def interpret(observer: Observer, fn: Callable[..., Any], *args: Any) -> Any:
    """``fn(*args)``, for pytrees with views among their leaves. Only arrays are traced."""
    leaves, tree = jax.tree.flatten(args, is_leaf=_is_view)
    traced = [i for i, leaf in enumerate(leaves) if _is_view(leaf) or is_array(leaf)]
    returned: list[Any] = []

    def flat(*arrays: Any) -> Values:
        result = fn(*jax.tree.unflatten(tree, _put(leaves, traced, arrays)))
        results, result_tree = jax.tree.flatten(result)
        places = [i for i, leaf in enumerate(results) if is_array(leaf)]
        returned[:] = result_tree, _put(results, places, [None] * len(places)), places
        return [results[i] for i in places]

    values = [leaves[i] for i in traced]
    jaxpr = jax.make_jaxpr(flat)(*(v.parameter.dense if _is_view(v) else v for v in values))
    arrays = _Interpreter(observer).run_to_arrays(jaxpr, values, "the function")
    result_tree, results, places = returned
    return result_tree.unflatten(_put(results, places, map(jnp.asarray, arrays)))


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct)


def _is_view(value: Any) -> bool:
    return isinstance(value, View)


def _put(values: Sequence[Any], places: Sequence[int], new: Any) -> Values:
    replaced = dict(zip(places, new, strict=True))
    return [replaced.get(i, value) for i, value in enumerate(values)]


def _without_views(values: Sequence[Any]) -> Values:
    return [None if _is_view(value) else value for value in values]


def _filled(arrays: Sequence[Any], views: Sequence[Any]) -> Values:
    """Undoes `_without_views`."""
    return [view if array is None else array for array, view in zip(arrays, views, strict=True)]


def _bind(eqn: JaxprEqn, operands: Sequence[Any]) -> Values:
    result = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return result if eqn.primitive.multiple_results else [result]


def _stand_in(aval: Any) -> jax.Array:
    """For a value that is never computed, while uses are only being found."""
    is_typed = bool(aval.sharding.mesh.explicit_axes)
    return jnp.zeros(aval.shape, aval.dtype, out_sharding=aval.sharding if is_typed else None)


class _Interpreter:
    def __init__(self, observer: Observer) -> None:
        self.observer = observer

    def run(self, closed: Any, args: Sequence[Any]) -> Values:
        """As `jax.core.eval_jaxpr`. Before jax 0.11, only a `ClosedJaxpr` has constants."""
        jaxpr, consts = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))
        readers = [*(eqn.invars for eqn in jaxpr.eqns), jaxpr.outvars]
        last = {id(atom): i for i, atoms in enumerate(readers) for atom in atoms}

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, Literal) else values[atom]

        for i, eqn in enumerate(jaxpr.eqns):
            operands, source = [read(atom) for atom in eqn.invars], eqn.source_info
            names = source_info_util.current_name_stack() + source.name_stack
            with source_info_util.user_context(source.traceback, name_stack=names), eqn.ctx.manager:
                step = self.step if any(map(_is_view, operands)) else _bind
                values.update(zip(eqn.outvars, step(eqn, operands), strict=True))
            for atom in eqn.invars:  # Outside jit, this frees the activations.
                if last[id(atom)] == i and not isinstance(atom, Literal):
                    values.pop(atom, None)
        return [read(atom) for atom in jaxpr.outvars]

    def run_to_arrays(self, closed: Any, args: Sequence[Any], what: str) -> Values:
        return self.run_forwarding(closed, args, what, lambda i, view: False)

    def run_forwarding(
        self, closed: Any, args: Sequence[Any], what: str, may_leave: Callable[[int, View], bool]
    ) -> Values:
        """`run`, where a view may be a result only if `may_leave` says so of it and its place."""
        atoms, results = getattr(closed, "jaxpr", closed).outvars, self.run(closed, args)
        for i, (result, atom) in enumerate(zip(results, atoms, strict=True)):
            if _is_view(result) and not may_leave(i, result):
                results[i] = self.dense(result, atom, f"is returned by {what}")
        return results

    def dense(self, value: Any, atom: Any, reason: str, eqn: JaxprEqn | None = None) -> Any:
        """Reports that `value`, if it is a view, is needed as an array."""
        if not _is_view(value):
            return value
        line = "" if eqn is None else source_info_util.summarize(eqn.source_info)
        self.observer.needs_dense(value.parameter, reason, line)
        return _stand_in(atom.aval)

    def step(self, eqn: JaxprEqn, operands: Values) -> Values:
        name = eqn.primitive.name
        if name in _CALLS and not eqn.params.get("branches_platforms"):
            return _CALLS[name](self, eqn, operands)
        if name == "ragged_dot_general" or (name == "dot_general" and all(map(_is_view, operands))):
            # One side has to play the activations: the smaller, where there is a choice.
            sizes = [size_of(view.factors()) for view in operands if name == "dot_general"]
            side = sizes.index(min(sizes)) if sizes else 0
            reason = "takes the place of the activations in a product"
            operands[side] = self.dense(operands[side], eqn.invars[side], reason, eqn)
            if not any(map(_is_view, operands)):
                return _bind(eqn, operands)
        try:
            if (use := find_use(eqn, operands)) is None:
                if name not in VIEW_RULES:
                    raise NoKernel(f"is used by {name}")
                return VIEW_RULES[name](eqn, *operands)
        except NoKernel as error:
            pairs = zip(operands, eqn.invars, strict=True)
            return _bind(eqn, [self.dense(value, atom, str(error), eqn) for value, atom in pairs])
        self.observer.served(use, source_info_util.summarize(eqn.source_info))
        return [_compute(use, result_type(eqn))]

    def jit(self, eqn: JaxprEqn, operands: Values) -> Values:
        """Inlined, so that views pass in and out."""
        results = self.run(eqn.params["jaxpr"], operands)
        return [
            meshes.place(x, placed) if isinstance(placed, NamedSharding) and is_array(x) else x
            for x, placed in zip(results, eqn.params["out_shardings"], strict=True)
        ]

    def remat(self, eqn: JaxprEqn, operands: Values) -> Values:
        views: Values = []

        def body(arrays: Values) -> Values:
            def is_outside(_: int, view: View) -> bool:
                """Whether the view holds nothing that was computed in here."""
                outer = {id(i) for v in operands if _is_view(v) for i in v.indices}
                return all(id(i) in outer or not is_traced(i) for i in view.indices)

            args = _filled(arrays, operands)
            results = self.run_forwarding(eqn.params["jaxpr"], args, "remat", is_outside)
            views[:] = [result if _is_view(result) else None for result in results]
            return _without_views(results)

        options = {"prevent_cse": bool(np.any(eqn.params["prevent_cse"]))}
        body = jax.checkpoint(body, policy=eqn.params["policy"], **options)  # type: ignore[arg-type]
        return _filled(body(_without_views(operands)), views)

    def scan(self, eqn: JaxprEqn, operands: Values) -> Values:
        """Views are closed over, and a scanned one is indexed by a counter."""
        jaxpr, length = eqn.params["jaxpr"], eqn.params["length"]
        # The scanned inputs and the stacked results come last, and have one more axis outside.
        scanned, stacked = (
            sum(atom.aval.ndim > inner.ndim for atom, inner in zip(atoms, avals, strict=True))  # type: ignore[attr-defined]
            for atoms, avals in ((eqn.invars, jaxpr.in_avals), (eqn.outvars, jaxpr.out_avals))
        )
        carried, first_x = len(eqn.outvars) - stacked, len(operands) - scanned
        consts, xs = operands[: first_x - carried], operands[first_x:]
        start, whole = operands[len(consts) : first_x], [None] * stacked

        def body(carry: Values, step: tuple[Any, Values]) -> tuple[Values, Values]:
            layers = _filled(step[1], [x.layer(0, step[0]) if _is_view(x) else x for x in xs])
            source = {id(layer): x for layer, x in zip(layers, xs, strict=True) if _is_view(x)}

            def is_unchanged(i: int, view: View) -> bool:
                return view is start[i] if i < carried else id(view) in source

            args = [*consts, *_filled(carry, start), *layers]
            results = self.run_forwarding(jaxpr, args, "scan", is_unchanged)
            whole[:] = [source.get(id(y)) for y in results[carried:]]
            return self.next_carry(eqn, start, results[:carried]), _without_views(results[carried:])

        steps = jnp.arange(length, dtype=jnp.int32), _without_views(xs)
        options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
        carry, ys = lax.scan(body, _without_views(start), steps, **options)
        return [*_filled(carry, start), *_filled(ys, whole)]

    def while_loop(self, eqn: JaxprEqn, operands: Values) -> Values:
        tested = eqn.params["cond_nconsts"]
        fixed = tested + eqn.params["body_nconsts"]
        start = operands[fixed:]

        def test(carry: Values) -> Any:
            args = [*operands[:tested], *_filled(carry, start)]
            return self.run(eqn.params["cond_jaxpr"], args)[0]

        def body(carry: Values) -> Values:
            args, jaxpr = (
                [*operands[tested:fixed], *_filled(carry, start)],
                eqn.params["body_jaxpr"],
            )
            results = self.run_forwarding(jaxpr, args, "a loop", lambda i, view: view is start[i])
            new = self.next_carry(eqn, start, results)
            if eqn.params["cond_jaxpr"].out_avals[0].ndim == 0:
                return new
            # After vmap the condition is an array, and the rows that are done stand still.
            going = test(carry)
            return jax.tree.map(lambda new, old: _select_rows(going, new, old), new, carry)

        return _filled(
            lax.while_loop(lambda c: jnp.any(test(c)), body, _without_views(start)), start
        )

    def next_carry(self, eqn: JaxprEqn, start: Values, results: Values) -> Values:
        """A loop may carry a view only if it leaves it as it is."""
        for first, result, atom in zip(start, results, eqn.outvars, strict=False):
            if result is not first:
                self.dense(first, atom, "is changed by a loop", eqn)
        return [None if _is_view(first) else x for first, x in zip(start, results, strict=True)]

    def cond(self, eqn: JaxprEqn, operands: Values) -> Values:
        index, *args = operands
        branches = eqn.params["branches"]
        return lax.switch(
            index, [functools.partial(self.run_to_arrays, b, args, "cond") for b in branches]
        )

    def custom_derivative(self, eqn: JaxprEqn, operands: Values) -> Values:
        """The function runs on the kernels, and the user's derivative on dequantized weights."""
        kind = eqn.primitive.name.removesuffix("_call")

        @jax.custom_jvp
        def call(*args: Any) -> Values:
            return self.run_to_arrays(eqn.params["call_jaxpr"], args, f"a {kind} function")

        def rule(args: Values, dots: Values) -> tuple[Values, Values]:
            moving = [i for i, dot in enumerate(dots) if not isinstance(dot, View | SymbolicZero)]

            @jax.checkpoint  # The backward pass dequantizes, so no dense weight is saved for it.
            def tangents(args: Values, dots: Values) -> Values:
                pairs = zip(args, eqn.invars, strict=True)
                dense = [_dequantize(x, atom.aval) if _is_view(x) else x for x, atom in pairs]
                primals = [dense[i] for i in moving]
                return jax.jvp(lambda *xs: _bind(eqn, _put(dense, moving, xs)), primals, dots)[1]

            return call(*args), tangents(args, [dots[i] for i in moving])

        call.defjvp(rule, symbolic_zeros=True)
        return call(*operands)


_CALLS: dict[str, Callable[[_Interpreter, JaxprEqn, Values], Values]] = {
    "cond": _Interpreter.cond,
    "custom_jvp_call": _Interpreter.custom_derivative,
    "custom_vjp_call": _Interpreter.custom_derivative,
    "jit": _Interpreter.jit,
    "remat2": _Interpreter.remat,
    "scan": _Interpreter.scan,
    "while": _Interpreter.while_loop,
}


def _select_rows(chosen: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    return lax.select(lax.broadcast_in_dim(chosen, old.shape, range(chosen.ndim)), new, old)


def _compute(use: Use, result: Any) -> jax.Array:
    if use.view.weight is None:
        return _stand_in(result)
    compute = _typed(use.compute, result)
    if any(map(is_traced, use.view.indices)):
        # Or else a loop would save a copy of each layer's weight for the backward pass.
        compute = jax.checkpoint(compute, prevent_cse=False)
    return compute(use.view, *use.operands)


def _dequantize(view: View, aval: Any) -> jax.Array:
    return _typed(lambda view: view.dequantize(aval.dtype), aval)(view)


def _typed(f: Callable[..., jax.Array], result: Any) -> Callable[..., jax.Array]:
    """On explicit mesh axes, leaves the reshapes in `f` to the compiler, and types its result."""
    mesh = result.sharding.mesh
    if not mesh.explicit_axes:
        return f
    return jax.jit(functools.partial(with_automatic_axes, mesh, f, result.sharding))
