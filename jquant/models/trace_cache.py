"""Caches traced programs beside JAX's compilation cache, if that is on.

JAX finds a compiled program by its lowered text, so each process must first trace and lower it.
For the kernels that takes seconds. Here `jax.export` saves that text, under a digest of all that
went into it. A file that is missing, damaged or cannot be written only costs the time.

A file is compressed by zlib. It holds a line of JSON with the warnings that tracing gave, and then
the program.
"""

import contextlib
import hashlib
import inspect
import io
import json
import pathlib
import pickle
import sys
import time
import zlib
from collections.abc import Callable
from typing import Any

import jax
import jaxlib
from jax.extend.core import Primitive
from jax.interpreters import mlir

import pallas_kernels
from jquant.checkpoint import atomic
from jquant.packed import meshes
from pallas_kernels import (
    compute_capability,
    give_warnings,
    has_gpu,
    interpreting,
    is_traced,
    load_runtime,
    multiprocessors,
    recording_warnings,
)

FOLDER = "jquant-traced"
_CUDNN_CALLS = "__cudnn$fmhaSoftmax", "__cudnn$fmhaScaleBiasSoftmax"  # The second has a mask.
_IMPORTED_AT = time.time()
_COVERED = {
    "jquant",
    "pallas_kernels",
    "jax",
    "jaxlib",
    "numpy",
    "ml_dtypes",
} | sys.stdlib_module_names


def platform_for(arrays: Any) -> str | None:
    """The platform to cache a call's trace for; None if it cannot be cached.

    An exported program has no derivative, and is for one device of one platform.
    """
    if _root() is None or interpreting():
        return None
    leaves = jax.tree.leaves(arrays)
    if any(map(is_traced, leaves)):
        return None
    devices = set()
    for leaf in leaves[0], leaves[-1]:  # A weight and an input. To ask each leaf would be slow.
        if isinstance(leaf, jax.Array):
            devices |= leaf.devices()
    device, *others = devices or jax.local_devices()[:1]
    if others:
        return None
    return "cpu" if device.platform == "cpu" else "cuda" if has_gpu() else None


def call(
    f: Callable[..., Any], arrays: tuple[Any, ...], static: tuple[Any, ...], platform: str
) -> list[jax.Array]:
    """The leaves of ``f(*arrays, *static)``, while `jit` traces."""
    leaves, tree = jax.tree.flatten(arrays)
    types = [jax.typeof(leaf) for leaf in leaves]

    @jax.jit
    def flat(*leaves: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(f(*jax.tree.unflatten(tree, leaves), *static))

    if meshes.find_mesh(*leaves) is not None or (source := _source_digest()) is None:
        return flat(*leaves)
    try:
        digest = _digest(f.__module__, tree, repr(types), static, platform, source, _surroundings())
    except _ForeignCode:
        return flat(*leaves)
    path = pathlib.Path(str(_root()), FOLDER, f"{f.__name__.strip('_')}-{digest}")
    if (program := _read(path)) is None:
        # JAX does not promise cuDNN's calls to its later versions, but none of them reads the file.
        unchecked = list(map(jax.export.DisabledSafetyCheck.custom_call, _CUDNN_CALLS))
        export = jax.export.export(flat, platforms=[platform], disabled_checks=unchecked)
        try:
            with recording_warnings() as warnings:
                program = export(*types)
        except (ValueError, NotImplementedError):  # A true fault is raised again below.
            return flat(*leaves)
        _write(path, program, warnings)
    return _call_p.bind(*leaves, call=program.call, types=program.out_avals)


# `program.call`, out of jit's sight. Else jit commits the results to their device, and compiles
# again when they come back as arguments.
_call_p = Primitive("call_cached")
_call_p.multiple_results = True
_call_p.def_impl(lambda *leaves, call, types: call(*leaves))
_call_p.def_abstract_eval(lambda *_, call, types: types)
mlir.register_lowering(_call_p, mlir.lower_fun(_call_p.impl))


def _root() -> str | None:
    """JAX's cache, unless it is off or is not a local folder."""
    root = jax.config.jax_compilation_cache_dir  # type: ignore[attr-defined]
    is_on = root and jax.config.jax_enable_compilation_cache  # type: ignore[attr-defined]
    return root if is_on and "://" not in root else None


def _surroundings() -> str:
    """What tracing and lowering read, beside the arguments and the source."""
    load_runtime()  # A cached program needs it. It also adds settings, so it comes first.
    card = jax.local_devices()[0].device_kind, compute_capability(), multiprocessors()
    return repr((*card, jax.__version__, jaxlib.__version__, sorted(jax.config.values.items())))


class _ForeignCode(Exception):
    """The program depends on a user's own class or function, whose source the digest would miss."""


class _Pickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        is_code = isinstance(obj, type) or inspect.isfunction(obj)
        if is_code and obj.__module__.partition(".")[0] not in _COVERED:
            raise _ForeignCode
        return NotImplemented


def _digest(*facts: Any) -> str:
    """Of every field: a `repr` may leave some out."""
    pickler = _Pickler(stream := io.BytesIO())
    pickler.fast = True  # Else the bytes depend on which equal objects are the same object.
    pickler.dump(facts)
    return hashlib.sha256(stream.getvalue()).hexdigest()


def _source_digest() -> str | None:
    """None if there are no source files, or if they are no longer those that were imported."""
    packages = pathlib.Path(__file__).parents[1], pathlib.Path(pallas_kernels.__file__).parent
    paths = sorted(path for package in packages for path in package.rglob("[!.]*.py"))
    if not paths or any(path.stat().st_ctime > _IMPORTED_AT for path in paths):
        return None
    return _digest(*(path.read_bytes() for path in paths))


def _read(path: pathlib.Path) -> jax.export.Exported | None:
    try:
        warnings, _, program = zlib.decompress(path.read_bytes()).partition(b"\n")
    except (OSError, zlib.error):  # zlib has a checksum.
        return None
    give_warnings(json.loads(warnings))
    return jax.export.deserialize(bytearray(program))


def _write(
    path: pathlib.Path, program: jax.export.Exported, warnings: list[tuple[str, str]]
) -> None:
    content = json.dumps(warnings).encode() + b"\n" + program.serialize()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic.scratch(path.parent) as folder:
            (folder / path.name).write_bytes(zlib.compress(content, level=1))
            (folder / path.name).replace(path)
