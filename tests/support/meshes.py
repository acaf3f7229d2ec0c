"""Meshes of simulated CPU devices, and what a compiled program sends between them."""

import math
import re

import jax
import pytest
from jax.sharding import AxisType

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
HAVE_DEVICES = jax.default_backend() == "cpu" and jax.device_count() >= 8

eight_devices = pytest.mark.skipif(
    not HAVE_DEVICES, reason="needs 8 CPU devices; test_processes.py runs it in a process with them"
)
both_meshes = pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=["auto", "explicit"])


def make_mesh(kind=AUTO, shape=(2, 4)):
    kinds = kind if isinstance(kind, tuple) else (kind,) * len(shape)
    names = ("data", "model", "spare")[: len(shape)]
    return jax.make_mesh(shape, names, kinds, devices=jax.devices()[: math.prod(shape)])


def traffic(compiled):
    """The (dtype, shape) of every array that a collective of `compiled` gives."""
    collective = r" = (.*?) (?:all-gather|all-reduce|all-to-all|reduce-scatter|collective-\w+)\S*\("
    return [
        (dtype, tuple(map(int, re.findall(r"\d+", shape))))
        for result in re.findall(collective, compiled.as_text())
        for dtype, shape in re.findall(r"(\w+)\[([\d,]*)\]", result)
    ]


def run_moving_only(marker, f, *args):
    """``jit(f)(*args)``, if all that crosses devices has an axis of `marker`, as activations do."""
    compiled = jax.jit(f).lower(*args).compile()
    others = [sent for sent in traffic(compiled) if marker not in sent[1]]
    assert not others, others
    return compiled(*args)
