"""Keeps traced programs beside JAX's compilation cache, if that is on.

JAX finds a compiled program by its lowered text, so each process must first trace and lower it.
For the kernels that takes seconds. Here `jax.export` saves that text, under a digest of all that
went into it. A file that is missing, damaged or cannot be written only costs the time.
"""

import contextlib
import functools
import hashlib
import io
import pathlib
import pickle
import zlib
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jaxlib
from jax.extend.core import Primitive
from jax.interpreters import mlir

import pallas_kernels
from jquant import checks, meshes
from jquant.checkpoint import atomic
from pallas_kernels import dispatch, target

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

FOLDER = "jquant-traced"
# JAX does not promise this call to its later versions, and none of them reads the file.
_CUDNN = [jax.export.DisabledSafetyCheck.custom_call("__cudnn$fmhaSoftmax")]


def kept_jit(
    *, static_from: int, donate: tuple[int, ...] = (), result_like: Callable[..., Any]
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """As `jax.jit`. A call on one device, outside any transformation, keeps its program.

    Args:
        static_from: The first static argument; all later ones are static too.
        donate: As `donate_argnums`.
        result_like: From the arguments, a pytree with the structure of the result.
    """

    def decorate(f: Callable[..., Any]) -> Callable[..., Any]:
        static = tuple(range(static_from, f.__code__.co_argcount))
        jit = functools.partial(jax.jit, static_argnums=static, donate_argnums=donate)

        @functools.cache
        def kept_for(platform: str) -> Callable[..., Any]:
            @functools.wraps(f)
            def from_disk(*args: Any) -> Any:
                results = _run(f, args[:static_from], args[static_from:], platform)
                return jax.tree.unflatten(jax.tree.structure(result_like(*args)), results)

            return jit(from_disk)

        plain = jit(f)

        @functools.wraps(plain)
        def call(*args: Any) -> Any:
            platform = _folder() and _platform_of(jax.tree.leaves(args[:static_from]))
            return (kept_for(platform) if platform else plain)(*args)

        return call

    return decorate


def _folder() -> str | None:
    """JAX's cache, unless it is off or is not a local folder."""
    root = jax.config.jax_compilation_cache_dir  # type: ignore[attr-defined]
    is_on = root and jax.config.jax_enable_compilation_cache  # type: ignore[attr-defined]
    return root if is_on and "://" not in root else None


def _platform_of(leaves: list[Any]) -> str | None:
    """None where an exported program would not do: it has no derivative, and one platform."""
    if any(map(checks.is_traced, leaves)) or target.interpreting():
        return None
    ends = leaves[0], leaves[-1]  # A weight and an input. To ask each leaf would slow a step.
    if not all(isinstance(leaf, jax.Array) for leaf in ends):
        return None
    device, *others = ends[0].devices() | ends[1].devices()
    if others:
        return None
    return "cpu" if device.platform == "cpu" else "cuda" if target.local_gpu() else None


def _run(
    f: Callable[..., Any], arrays: tuple[Any, ...], static: tuple[Any, ...], platform: str
) -> list[jax.Array]:
    """The leaves of ``f(*arrays, *static)``, while `jit` traces."""
    leaves, tree = jax.tree.flatten(arrays)
    types = [jax.typeof(leaf) for leaf in leaves]

    @jax.jit
    def flat(*leaves: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(f(*jax.tree.unflatten(tree, leaves), *static))

    if meshes.find_mesh(*leaves) is not None:
        return flat(*leaves)
    digest = _digest(f.__module__, tree, repr(types), static, platform, repr(_surroundings()))
    path = pathlib.Path(str(_folder()), FOLDER, f"{f.__name__.strip('_')}-{digest}")
    if (program := _read(path)) is None:
        try:
            program = jax.export.export(flat, platforms=[platform], disabled_checks=_CUDNN)(*types)
        except (ValueError, NotImplementedError):  # A true fault is raised again below.
            return flat(*leaves)
        # A warning comes from tracing, so a later process must trace to give it.
        if _SOURCE_AT_IMPORT and not dispatch.has_warned():
            _write(path, program)
    return _call_p.bind(*leaves, call=program.call, types=program.out_avals)


# `program.call`, out of jit's sight. Else jit commits the results to their device, and compiles
# again when they come back as arguments.
_call_p = Primitive("call_kept")
_call_p.multiple_results = True
_call_p.def_impl(lambda *leaves, call, types: call(*leaves))
_call_p.def_abstract_eval(lambda *_, call, types: types)
mlir.register_lowering(_call_p, mlir.lower_fun(_call_p.impl))


def _surroundings() -> tuple[Any, ...]:
    """What tracing and lowering read, beside the arguments."""
    card = jax.local_devices()[0].device_kind, target.compute_capability(), target.multiprocessors()
    # The kernels are imported when first used, and the source may have been edited by then.
    code = _SOURCE_AT_IMPORT, _source_digest(), jax.__version__, jaxlib.__version__
    return *card, *code, sorted(jax.config.values.items())


def _digest(*facts: Any) -> str:
    """Of every field: a `repr` may leave some out."""
    pickler = pickle.Pickler(stream := io.BytesIO())
    pickler.fast = True  # Else the bytes depend on which equal objects are the same object.
    pickler.dump(facts)
    return hashlib.sha256(stream.getvalue()).hexdigest()


def _source_digest() -> str | None:
    """None for an install without source files."""
    packages = pathlib.Path(__file__).parents[1], pathlib.Path(pallas_kernels.__file__).parent
    paths = sorted(path for package in packages for path in package.rglob("[!.]*.py"))
    return _digest(*(path.read_bytes() for path in paths)) if paths else None


def _read(path: pathlib.Path) -> jax.export.Exported | None:
    try:
        return jax.export.deserialize(bytearray(zlib.decompress(path.read_bytes())))
    except (OSError, zlib.error):  # zlib has a checksum.
        return None


def _write(path: pathlib.Path, program: jax.export.Exported) -> None:
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic.scratch(path.parent) as folder:
            (folder / path.name).write_bytes(zlib.compress(program.serialize(), level=1))
            (folder / path.name).replace(path)


_SOURCE_AT_IMPORT = _source_digest()
