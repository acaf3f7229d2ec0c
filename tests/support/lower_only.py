"""``pytest -m gpu --lower-only=FOLDER``: lowers the GPU tests' kernels, with no GPU.

The tests run as if on an H100. Each kernel that they reach is lowered for CUDA, which runs Mosaic's
layout inference and checks; its call is recorded in FOLDER; and it gives zeros. So comparisons are
evaluated but not enforced, and a test fails only by another exception. A kernel that is missing
from `KERNELS` raises one. It needs ``--assert=plain``.
"""

import ast
import functools
import hashlib
import importlib
import importlib.machinery
import pathlib
import pickle
import sys
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import dispatch, target
from tests.support import repeats
from tests.support.kernel_calls import KERNELS, Call


class _WithoutAsserts(ast.NodeTransformer):
    def visit_Assert(self, node):
        return ast.copy_location(ast.Expr(node.test), node)


class _Loader(importlib.machinery.SourceFileLoader):
    """Imports the tests with ``assert x`` as plain ``x``, and leaves no bytecode behind."""

    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if not name.startswith("tests."):
            return None
        if spec := importlib.machinery.PathFinder.find_spec(name, path):
            spec.loader = cls(name, spec.origin)
        return spec

    def get_code(self, name):
        tree = _WithoutAsserts().visit(ast.parse(self.get_source(name)))
        return compile(tree, self.path, "exec")


def pytest_configure(config):
    repeats.ONCE = True
    sys.meta_path.insert(0, _Loader)
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(scope="session", autouse=True)
def on_a_pretended_gpu(pytestconfig):
    from jquant.layers import contiguous_cache
    from tests.pallas_kernels.sampling import oracle

    folder = pathlib.Path(pytestconfig.getoption("lower_only"))
    folder.mkdir(exist_ok=True)
    card = types.SimpleNamespace(compute_capability="9.0", core_count=132)
    choose_cuda = types.SimpleNamespace(platform_dependent=lambda *args, cuda, default: cuda(*args))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(target, "local_gpu", lambda: card)
        patch.setattr(jax, "default_backend", lambda: "gpu")
        patch.setattr(dispatch, "lax", choose_cuda)
        patch.setattr(contiguous_cache, "_why_not_cudnn", lambda *_: "there is no GPU")
        for name in "assert_array_equal", "assert_allclose":
            patch.setattr(np.testing, name, lambda *_, **__: None)
        for name in "chi_square", "independence":
            patch.setattr(oracle, name, lambda *_: 1.0)
        for path, name in KERNELS:
            stand_in = functools.partial(_lower, folder, (path, name))
            patch.setattr(importlib.import_module(f"pallas_kernels.{path}"), name, stand_in)
        yield


@pytest.fixture(autouse=True)
def quiet_about_zeros():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


_results = {}


def _lower(folder, kernel, *args, **options):
    call = Call.of(kernel, args, options)
    path = folder / f"{hashlib.sha256(repr(call).encode()).hexdigest()}.call"
    if not path.exists():  # Else some worker has lowered it.
        _results[path] = call.lower().out_info
        path.write_bytes(pickle.dumps(call))
    if path not in _results:
        _results[path] = call.trace().out_info
    return jax.tree.map(lambda out: jnp.zeros(out.shape, out.dtype), _results[path])
