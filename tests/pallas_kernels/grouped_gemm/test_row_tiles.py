"""Tiles of rows, and the jnp path that GPUs take."""

import jax
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from pallas_kernels import RowTiles
from pallas_kernels.grouped_gemm import xla
from tests.support.experts import exact_ragged_dot, random_stack
from tests.support.weights import TOLERANCE, random_activations, relative_error

ROWS, HEIGHT = 21, 4
tiles_of = jax.jit(lambda sizes: RowTiles.of(sizes, ROWS, HEIGHT))


@given(st.lists(st.integers(0, ROWS), min_size=5, max_size=5))
@example([1, 2, 3, 4, ROWS])  # As many tiles as there can be.
def test_each_row_of_a_group_has_one_place_in_a_tile_of_that_group(ends):
    sizes = np.diff(sorted(ends), prepend=0)
    experts, rows, places, used = jax.device_get(tiles_of(sizes))
    total = sizes.sum()
    assert used == sum(-(-sizes // HEIGHT))
    assert (rows[used:] == ROWS).all() and (rows < ROWS).sum() == total
    np.testing.assert_array_equal(rows.ravel()[places[:total]], np.arange(total))
    np.testing.assert_array_equal(experts[places[:total] // HEIGHT], np.arange(5).repeat(sizes))
    assert (places[total:] == rows.size).all() and set(experts) <= set(range(5))


@pytest.mark.parametrize(("is_dense", "height", "singly"), [(False, 16, False), (True, 1, True)])
def test_the_jnp_path_of_accelerators(is_dense, height, singly):
    w, exact = random_stack(3, 64, 128)
    stack, layout = (exact.astype("f4"), None) if is_dense else (w._tiles_v1, w._packing.layout)
    x, sizes = random_activations(ROWS, 128), np.array([2, 0, 18])

    @jax.jit
    def product(x, stack, sizes):
        tiles = RowTiles.of(sizes, ROWS, height)
        return xla.on_accelerator(x, stack, tiles, layout, singly)

    want = exact_ragged_dot(x, exact, sizes)
    assert relative_error(product(x, stack, sizes), want) < TOLERANCE["float32"]
