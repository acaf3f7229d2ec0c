"""`jax.jit` for a model's stages, which can compile ahead of time and several at once."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ParamSpec, TypeVar

import jax
from jax.interpreters import mlir

from jquant.models import trace_cache

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_MOST_REUSES = 100  # Of an MLIR context. JAX stops at 10.


class _Compiler:
    """Lowers programs in the caller's thread, and compiles them in others.

    Lowering is Python, so threads would not speed it up; and it reads JAX settings that belong to
    the caller's thread.
    """

    def __init__(self, pool: ThreadPoolExecutor) -> None:
        self._pool = pool
        self._results: dict[Any, Any] = {}

    def start(self, jitted: Any, arrays: tuple[Any, ...], static: tuple[Any, ...]) -> Any:
        """Starts to compile a call, unless an equal one has been started. Returns its types."""
        leaves, tree = jax.tree.flatten(arrays)
        key = jitted, tree, tuple((leaf.shape, leaf.dtype) for leaf in leaves), static
        if key not in self._results:
            with _compiling_with(None):  # Programs that this one calls become part of it.
                lowered = jitted.lower(*arrays, *static)
            _leave_context_of(lowered)
            self._pool.submit(lowered.compile)  # The real call reports any error.
            self._results[key] = jax.tree.map(
                lambda out: jax.ShapeDtypeStruct(out.shape, out.dtype), lowered.out_info
            )
        return self._results[key]


def _leave_context_of(lowered: Any) -> None:
    """Uses up a program's MLIR context, which JAX would give to this thread's next lowerings too.

    A kernel loads dialects into its context, and that can crash a thread that is compiling in it.
    """
    context = lowered.compiler_ir().context
    for _ in range(_MOST_REUSES):
        if mlir.make_ir_context() is not context:
            break


_compiler: contextvars.ContextVar[_Compiler | None] = contextvars.ContextVar("compiler")


@contextlib.contextmanager
def compiling_only() -> Iterator[None]:
    """Programs called in this context are compiled but not run, and return `ShapeDtypeStruct`s.

    Leaving it waits for them all. Later calls on uncommitted arrays then compile nothing.
    """
    with ThreadPoolExecutor() as pool, _compiling_with(_Compiler(pool)):
        yield


@contextlib.contextmanager
def _compiling_with(compiler: _Compiler | None) -> Iterator[None]:
    token = _compiler.set(compiler)
    try:
        yield
    finally:
        _compiler.reset(token)


def program(
    *, static_from: int, result_like: Callable[..., Any] | None = None, **options: Any
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """As `jax.jit`, for a function that takes its arguments by position.

    Args:
        static_from: The first static argument; all later ones are static too.
        result_like: From the arguments, a pytree with the structure of the result. Give it for a
            program with kernels, whose trace is then cached in the `trace_cache`.
        **options: For `jax.jit`.
    """

    def decorate(f: Callable[..., Any]) -> Callable[..., Any]:
        static = tuple(range(static_from, f.__code__.co_argcount))
        jit = functools.partial(jax.jit, static_argnums=static, **options)
        plain = jit(f)

        @functools.cache
        def cached_for(platform: str) -> Callable[..., Any]:
            @functools.wraps(f)
            def from_disk(*args: Any) -> Any:
                assert result_like is not None
                leaves = trace_cache.call(f, args[:static_from], args[static_from:], platform)
                return jax.tree.unflatten(jax.tree.structure(result_like(*args)), leaves)

            return jit(from_disk)

        @functools.wraps(plain)
        def call(*args: Any) -> Any:
            platform = result_like and trace_cache.platform_for(args[:static_from])
            jitted = cached_for(platform) if platform else plain
            if (compiler := _compiler.get(None)) is None:
                return jitted(*args)
            return compiler.start(jitted, args[:static_from], args[static_from:])

        return call

    return decorate
