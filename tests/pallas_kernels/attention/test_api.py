"""`decode_attention` on its jnp path."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

import jquant
from pallas_kernels.attention import xla
from pallas_kernels.attention.reference import Inputs, Options
from tests.support.attention import EVERYTHING, check, in_pages, in_rows, random_case, random_inputs


@pytest.mark.parametrize(
    ("max_length", "window", "dtype"),
    [(20, None, "bfloat16"), (20, 3, "float32"), (300, None, "float16"), (400, 70, "float32")],
)
@given(data=st.data())
def test_it_matches_float64(max_length, window, dtype, data):
    lengths = data.draw(st.lists(st.integers(-1, max_length), min_size=3, max_size=3))
    inputs = random_inputs(lengths, 6, 2, max_length, 8, dtype, unused=7.0)
    check(inputs, jquant.decode_attention(*inputs, window=window), window)


@pytest.mark.parametrize(("max_length", "window"), [(128, None), (320, 70)])
@given(data=st.data())
def test_pages_match_float64(max_length, window, data):
    lengths = data.draw(st.lists(st.integers(-1, max_length), min_size=3, max_size=3))
    inputs = random_inputs(lengths, 6, 2, max_length, 8, "float32", unused=7.0)
    paged, table = in_pages(inputs)
    used = np.where(np.arange(0, max_length, 64) <= inputs.lengths[:, None], table, -1)
    results = jquant.decode_attention(*paged, pages=used, window=window)
    check(inputs, in_rows(results, table), window)


@pytest.mark.parametrize(
    ("max_length", "dtype", "extras"),
    [
        (64, "bfloat16", EVERYTHING | {"pairs": 1}),
        (320, "float32", EVERYTHING | {"pairs": 3, "window": 70}),
        (320, "float16", {"arrays": "query_norm sinks", "append": False}),
    ],
)
def test_the_options_match_float64(max_length, dtype, extras):
    lengths = [0, 5, max_length - 1, max_length]
    inputs, options = random_case((lengths, 6, 2, max_length, 8, dtype), extras, unused=7.0)
    check(inputs, jquant.decode_attention(*inputs, **options), **options)
    paged, table = in_pages(inputs)
    results = jquant.decode_attention(*paged, pages=table, **options)
    check(inputs, in_rows(results, table), **options)


@pytest.mark.parametrize("max_length", [5, 200])
def test_a_ring_wraps_around(max_length):
    lengths = [-1, 2, max_length, 3 * max_length + 2]
    inputs = random_inputs(lengths, 2, 1, max_length, 8, "float32", unused=7.0)
    check(inputs, jquant.decode_attention(*inputs, ring=True), ring=True)


def test_a_cache_that_is_only_read_is_not_copied():
    inputs, options = random_case(([3], 2, 1, 20, 8, "float32"), {"append": False})
    inputs = jax.device_put(inputs)
    _, keys, values = jquant.decode_attention(*inputs, **options)
    assert keys is inputs.keys and values is inputs.values


@pytest.mark.parametrize("mapped", ["gate", "sinks"])
def test_vmap_over_an_option(mapped):
    inputs, options = random_case(([3, 9], 2, 1, 20, 8, "float32"), EVERYTHING, unused=7.0)
    stack = np.stack([options[mapped], -options[mapped]])
    results = jax.vmap(lambda x: jquant.decode_attention(*inputs, **options | {mapped: x}))(stack)
    for x, *each in zip(stack, *results, strict=True):
        check(inputs, each, **options | {mapped: x})


def test_the_gradient_reaches_the_sinks():
    """With keys of zero and values of one, the output for n tokens is ``n / (n + exp(sink))``."""
    qkv, keys, values, *rest = random_inputs([3], 1, 1, 20, 8, "float32")
    qkv[:, 1], keys[:], qkv[:, 2], values[:] = 0, 0, 1, 1
    gradient = jax.grad(
        lambda s: jquant.decode_attention(qkv, keys, values, *rest, sinks=s)[0].mean()
    )
    np.testing.assert_allclose(gradient(np.log([2.0])), -4 * 2 / (4 + 2) ** 2, rtol=1e-5)


@pytest.mark.parametrize("window", [None, 70])
def test_a_gpus_jnp_path_reads_many_pages_in_pieces(window, monkeypatch):
    monkeypatch.setattr(xla, "_MOST_PAGED_SLOTS", 3 * 128)
    monkeypatch.setattr(lax, "platform_dependent", lambda x, cpu, default: default(x))
    inputs = random_inputs([0, 200, 319], 6, 2, 320, 8, "float32", unused=7.0)
    paged, table = in_pages(inputs)
    attend = functools.partial(xla.decode_attention, options=Options(window))
    arrays = jax.device_put(Inputs(*paged, table))
    check(inputs, in_rows(attend(arrays), table), window)
    assert "f32[3,2,320,8]" not in str(jax.make_jaxpr(attend)(arrays))


def test_under_vmap_a_page_that_does_not_exist_stores_nothing_in_another_pool():
    inputs = random_inputs([70, 5, 5], 2, 1, 128, 8, "float32", unused=0.0)
    paged, table = in_pages(inputs)
    tables = np.stack([table, table])
    tables[:, 1:, 0] = -1, len(paged.keys)
    results = jax.vmap(lambda pages: jquant.decode_attention(*paged, pages=pages))(tables)
    for each in zip(*results, strict=True):
        check(inputs._replace(lengths=np.array([70, -1, -1])), in_rows(each, table))


@pytest.mark.parametrize(("max_length", "scale"), [(20, 1), (300, np.float32(1 / 64))])
def test_a_scale_replaces_the_default(max_length, scale):
    inputs = random_inputs([5, max_length - 1], 4, 2, max_length, 8, "float32", unused=7.0)
    check(inputs, jquant.decode_attention(*inputs, scale=scale), scale=scale)


def test_the_gradient_uses_the_scale():
    """The gradient of the output's sum with respect to a value is that token's softmax weight."""
    qkv, keys, values, lengths, cos, sin = random_inputs([149], 1, 1, 200, 8, "float32", unused=0.0)
    cos[:], sin[:] = 1, 0

    def total(values):
        return jquant.decode_attention(qkv, keys, values, lengths, cos, sin, scale=0.9)[0].sum()

    seen = np.concatenate([keys[0, 0, :149], qkv[0, 1:2]]).astype("f8")
    weights = np.exp(0.9 * seen @ qkv[0, 0])
    want = (weights / weights.sum())[:149]
    np.testing.assert_allclose(jax.grad(total)(values)[0, 0, :149, 0], want, rtol=1e-5)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="elsewhere the jnp path reads it all")
@pytest.mark.parametrize("extras", [{}, {"arrays": "sinks", "append": False}])
def test_a_cpu_leaves_most_of_a_long_cache_unread(extras):
    inputs, options = random_case(([600], 2, 1, 4096, 8, "float32"), extras, unused=0.0)
    inputs.values[:, :, :256] = inputs.values[:, :, 768:] = np.nan
    check(inputs, jquant.decode_attention(*inputs, window=100, **options), 100, **options)


def test_vmap():
    inputs = random_inputs([0, 150, 5, 199], 2, 1, 200, 8, "float32", unused=0.0)
    results = jax.vmap(jquant.decode_attention)(*(x.reshape(2, 2, *x.shape[1:]) for x in inputs))
    check(inputs, [y.reshape(4, *y.shape[2:]) for y in results])


def test_the_gradient_of_a_mean_of_values():
    """With keys of zero, every token weighs the same."""
    qkv, keys, values, *rest = random_inputs([149], 1, 1, 200, 8, "float32", unused=0.0)
    qkv[:, 1] = keys[:] = 0
    gradient = jax.grad(lambda v: jquant.decode_attention(qkv, keys, v, *rest)[0].sum())(values)
    np.testing.assert_allclose(gradient[0, 0, :, 0], (np.arange(200) < 149) / 150, rtol=1e-5)


def test_inside_shard_map_with_x64():
    inputs = random_inputs([3, 180], 2, 1, 200, 8, "float32", unused=0.0)
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "data")
    split = jax.shard_map(
        jquant.decode_attention, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data")
    )
    with jax.enable_x64():
        check(inputs, jax.jit(split)(*inputs))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"values": np.ones((1, 2, 9, 8), "f4")},
            r"must both be.*\[1, 2, 10, 8\] and \[1, 2, 9, 8",
        ),
        ({"qkv": np.ones((1, 7, 8), "f4")}, "heads is a positive multiple of 2"),
        ({"qkv": np.ones((1, 8, 8), "f2")}, "one floating-point dtype"),
        ({"lengths": np.int32(1)}, r"lengths must be \[1\]"),
        ({"lengths": np.ones(1, "f4")}, "lengths must be int32"),
        ({"cos": np.ones((1, 8), "f4")}, "head_dim / 2"),
        ({"sin": np.ones((1, 2), "f4")}, r"sin must be \[1, 4\]"),
        ({"sinks": np.ones(2)}, r"sinks must be \[4\]"),
        ({"gate": np.ones((1, 4, 8), "i4")}, "gate must be floating-point"),
        ({"key_norm": np.ones((2, 8))}, r"key_norm must be \[8\]"),
        ({"append": False, "value_norm": np.ones(8)}, "give no value_norm"),
        ({"append": False, "qkv": np.ones((1, 3, 8), "f4")}, r"must be \[1, heads, 8\]"),
        ({"append": None}, "append must be True or False"),
        ({"epsilon": -1}, "epsilon must be finite and at least 0"),
        ({"pages": np.zeros(1, "i4")}, r"pages must be \[batch, count\]"),
        ({"pages": np.zeros((1, 1), "i4")}, r"With pages.*64.*got \[1, 2, 10, 8\]"),
        ({"norm_offset": None}, "norm_offset must be a finite number"),
        ({"ring": 1}, "ring must be True or False"),
        ({"ring": True, "window": 3}, "give no pages or window"),
        ({"window": 0}, "at least 1"),
        ({"window": 1.5}, "window must be None or an integer"),
        ({"scale": 0}, "scale must be positive and finite"),
        ({"scale": float("nan")}, "scale must be positive and finite"),
        ({"scale": np.ones(2)}, "scale must be None or a number"),
        ({"implementation": "mosaic_gpu"}, "float16 and bfloat16, not float32"),
    ],
)
def test_misuse_is_named(changes, message):
    inputs = random_inputs([3], 4, 2, 10, 8, "float32")._asdict()
    with pytest.raises((ValueError, TypeError), match=message):
        jquant.decode_attention(**inputs | changes)
