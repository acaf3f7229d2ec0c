"""Views against NumPy, on an array that holds each element's own position."""

import math

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np

from jquant.nn.layout import Layout
from jquant.nn.views import NoKernel, Parameter, View

shapes = st.lists(st.sampled_from([1, 2, 3, 4, 6]), min_size=2, max_size=4).map(tuple)


def positions(view):
    found = np.array(sum(f.stride * i for f, i in zip(view.picked, view.indices, strict=True)))
    for factor in view.factors():
        found = found[..., None] + factor.stride * np.arange(factor.size)
    return found.reshape(view.shape)


def divisors(n):
    return st.sampled_from([d for d in range(1, n + 1) if n % d == 0])


@hypothesis.settings(max_examples=100)
@hypothesis.given(shapes, st.data())
def test_a_view_finds_the_elements_that_numpy_does(shape, data):
    want = np.arange(math.prod(shape)).reshape(shape)
    view = View.of(Parameter("w", jax.ShapeDtypeStruct(shape, "float32")))
    for step in range(2):
        order = data.draw(st.permutations(range(want.ndim)))
        view, want = view.transpose(order), want.transpose(order)
        want = want.reshape(data.draw(divisors(want.size)), 1, -1)
        length = data.draw(divisors(want.shape[2]))
        index = data.draw(st.integers(0, want.shape[2] // length - 1))
        try:
            view = view.reshape(want.shape).pick(2, index, length)
        except NoKernel:
            assert step or order != sorted(order)  # Any reshape of the parameter itself is regular.
            return
        want = want[..., index * length : (index + 1) * length]
        np.testing.assert_array_equal(positions(view), want)


def test_a_layout_keeps_each_part_in_the_parameters_order():
    dense, layout = np.arange(120).reshape(2, 3, 4, 5), Layout.of_axes((2, 3, 4, 5), [3, 0], [2])
    arranged = jax.jit(layout.arrange)(dense)
    np.testing.assert_array_equal(arranged, dense.transpose(1, 0, 3, 2).reshape(3, 10, 4))
    assert layout.packed_axes([("a",), ("b",), ("c",), ("d",)]) == [("b",), ("a", "d"), ("c",)]
