"""jinja2's sandbox, with limits on the time and the memory that a template may take.

A thread cannot be interrupted from outside, so the template checks itself: each loop iteration,
call and operator reports to a `Budget`.
"""

import contextvars
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jinja2
import jinja2.sandbox
import jinja2.utils
import jinja2.visitor
from jinja2 import nodes

from jquant.text.budget import COSTLY, Budget

SOURCE_CHARACTERS = 100_000

_budget: contextvars.ContextVar[Budget] = contextvars.ContextVar("budget")
# The sizes of these methods' results are hard to foresee, and no chat needs them.
_REFUSED_METHODS = ("encode", "to_bytes", "translate")
_JINJA_KEYWORDS = ("_loop_vars", "_block_vars")  # jinja2 adds these to calls, for its own use.


def run(template: jinja2.Template, variables: Mapping[str, Any]) -> str:
    """Renders a template from `Sandbox.load` with a fresh budget."""
    token = _budget.set(Budget(variables))
    try:
        return template.render(variables)
    finally:
        _budget.reset(token)


class Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """An environment whose templates must be made by `load` and rendered by `run`."""

    intercepted_binops = frozenset(jinja2.sandbox.SandboxedEnvironment.default_binop_table)

    def __init__(self, filters: Mapping[str, Callable[..., Any]], **options: Any) -> None:
        super().__init__(optimized=False, **options)  # The optimizer would run code unchecked.
        del self.globals["lipsum"]
        self.globals["namespace"] = _Namespace
        self.filters = {name: _limited(name, f) for name, f in {**self.filters, **filters}.items()}
        self.tests = {name: _limited(name, test) for name, test in self.tests.items()}
        self.filters |= {"_check_time": _check_time, "_charge": _charge, "_print": _print}

    def load(self, source: str) -> jinja2.Template:
        if len(source) > SOURCE_CHARACTERS:
            raise OverflowError(f"it is longer than the limit of {SOURCE_CHARACTERS:,} characters")
        return self.from_string(_AddChecks().visit(self.parse(source)).set_environment(self))

    def concat(self, parts: Iterable[str]) -> str:  # type: ignore[override]
        """Joins the output of the template, a macro or a block."""
        budget, parts = _budget.get(), list(parts)
        budget.check(sum(map(len, parts)))
        return budget.charge("".join(parts))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        budget = _budget.get()
        budget.check_operator(operator, left, right)
        return budget.charge(self.binop_table[operator](left, right))

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        budget = _budget.get()
        method = getattr(function, "__wrapped__", function)  # jinja2 wraps str.format.
        name, owner = getattr(method, "__name__", ""), getattr(method, "__self__", None)
        named = {key: value for key, value in kwargs.items() if key not in _JINJA_KEYWORDS}
        budget.check(sum(map(budget.size, (*args, *named.values()))))
        if name == "_strftime_now":
            budget.check_call("format", args, named)
        elif isinstance(owner, str) and name.startswith("format"):
            budget.check_call("str.format", (owner, *args), named)
        elif isinstance(owner, str) and name in COSTLY:
            args = _listed(args)
            budget.check_call(name, (*args, owner) if name == "join" else (owner, *args), named)
        return budget.charge(super().call(context, function, *args, **kwargs))

    def getitem(self, obj: Any, argument: Any) -> Any:
        _budget.get().check()
        return super().getitem(obj, argument)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        refused = attr in _REFUSED_METHODS and isinstance(obj, str | int)
        return not refused and super().is_safe_attribute(obj, attr, value)


class _Namespace(jinja2.utils.Namespace):
    """A namespace can grow after it has been measured, so it never prints its contents."""

    def __repr__(self) -> str:
        return "<Namespace>"


@jinja2.pass_context  # This keeps jinja2 from computing the argument while it compiles.
def _check_time(_: Any, value: Any) -> Any:
    _budget.get().check()
    return value


@jinja2.pass_context
def _charge(_: Any, value: Any) -> Any:
    return _budget.get().charge(value)


@jinja2.pass_context
def _print(_: Any, value: Any) -> str:
    return _budget.get().charge(value if isinstance(value, str) else str(value))


def _limited(name: str, function: Any) -> Callable[..., Any]:
    """A filter or a test that reports to the budget."""
    first = int(hasattr(function, "jinja_pass_arg"))  # jinja2 may pass its own state first.

    @functools.wraps(function)
    def limited(*args: Any, **kwargs: Any) -> Any:
        budget = _budget.get()
        if name in COSTLY:
            args = _listed(args)
            budget.check_call(name, args[first:], kwargs)
        result = function(*args, **kwargs)
        if isinstance(result, Iterator):
            return budget.charge_iterator(result, [*args[first:], *kwargs.values()])
        return budget.charge(result)

    return limited


def _listed(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Turns iterators, such as the result of ``map``, into lists, which can be measured."""
    return tuple(list(arg) if isinstance(arg, Iterator) else arg for arg in args)


class _AddChecks(jinja2.visitor.NodeTransformer):
    """Passes through the budget whatever jinja2 would compute without calling the environment."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        match node := super().generic_visit(node):
            case nodes.Output():
                node.nodes = [_filter("_print", child) for child in node.nodes]
            case nodes.For():
                node.body.insert(0, nodes.ExprStmt(_filter("_check_time", nodes.Const(None))))
                node.test = node.test and _filter("_check_time", node.test)
            case nodes.Concat():
                return _filter("join", nodes.List(node.nodes))
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load"):
                return _filter("_charge", node)
            case nodes.Compare():
                return _filter("_check_time", node)
            case nodes.Getitem(arg=nodes.Slice()):
                return _filter("_charge", node)
        return node


def _filter(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)
