"""Kernels that start before the one ahead of them has ended."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jquant
from tests.support.machine_code import abstract_weight, check, compile_kernels
from tests.support.repeats import repeats
from tests.support.weights import random_activations, random_weight

on_the_kernel = functools.partial(jquant.matmul, implementation="mosaic_gpu")


@pytest.mark.kernel
@pytest.mark.parametrize("m", [1, 9])
def test_no_kernel_touches_global_memory_before_it_waits(m):
    if jax.__version_info__ < (0, 12):
        pytest.skip("kernels overlap from jax 0.12 on")

    def product(x, w):
        return on_the_kernel(x, w.T, norm=x[0], residual=x)

    x = jax.ShapeDtypeStruct((m, 384), "bfloat16")
    for kernel in compile_kernels(product, x, abstract_weight(384, 384)):
        assert "griddepcontrol.wait" in check([kernel])


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 16])
def test_soak_of_a_chain_in_one_program(m):
    """It gives the bits of separate calls, though each weight is written just before it is read."""
    weights = [random_weight(2048, 2048, seed=seed).pack() for seed in range(2)]
    norm = jnp.asarray(random_activations(2048, dtype="bfloat16"))

    def step(x, weights):
        w = jax.tree.map(functools.partial(jnp.where, x[0, 0] > 0), *weights)
        y = on_the_kernel(x, w.T, norm=norm)
        return on_the_kernel(y, w.T, norm=norm, residual=x)

    @jax.jit
    def chain(x, weights):
        return functools.reduce(step, [weights] * 12, x)

    x = jnp.asarray(random_activations(m, 2048, dtype="bfloat16"))
    want = functools.reduce(step, [weights] * 12, x)
    for _ in range(repeats(500)):
        np.testing.assert_array_equal(chain(x, weights), want)
