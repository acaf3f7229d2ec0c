"""Expected values come from the function itself, run by JAX on dense parameters."""

import collections
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType, NamedSharding

import jquant
from jquant.nn import quantize_function
from tests.support.machine_code import count_kernels, lower_for_cuda
from tests.support.weights import random_activations, random_weight, relative_error

N, K = 48, 32
X, IDS = random_activations(3, K), np.array([[1, 47, -2], [0, 7, 7]])
TOLERANCE = 1e-5  # For several float32 products in a row.


@pytest.fixture(autouse=True)
def float32_products():
    with jax.default_matmul_precision("highest"):
        yield


def abstract(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def packed(*stack):
    """A weight ``[*stack, N, K]``, and its exact values."""
    weights = [random_weight(N, K, group_size=32, seed=i) for i in range(np.prod(stack, dtype=int))]
    stacked = jax.tree.map(
        lambda *leaves: np.reshape(leaves, (*stack, *leaves[0].shape)), *(w.pack() for w in weights)
    )
    return stacked, np.reshape([w.exact() for w in weights], (*stack, N, K)).astype(np.float32)


def assert_close(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(*map(jax.tree.leaves, (got, want)), strict=True):
        assert a.dtype == b.dtype
        np.testing.assert_array_equal(np.isnan(a), np.isnan(b))
        assert relative_error(np.nan_to_num(a), np.nan_to_num(b)) < TOLERANCE


def is_packed(leaf):
    return isinstance(leaf, jquant.QuantizedArray)


def every_use(p, x, ids):
    """Each parameter is one weight ``[N, K]``, or two, in another arrangement."""
    table, heads = p["table"], x.reshape(-1, 4, 8)
    sizes = jnp.array([1, len(x) - 1])
    return {
        "rows": table[ids],
        "past the end": jnp.take(table, ids + 5, axis=0),
        "mapped rows": jax.vmap(lambda i: table[i])(ids[0]),
        "one row": table[ids[0, 1]] + table[3],
        "tied": x @ table.T,
        "on the left": jnp.einsum("nk,bk->nb", table, x),
        "columns": p["columns"][:, ids],
        "free axes": jnp.einsum("bd,ndh->bhn", x, p["query"]),
        "turned": x @ p["query"].transpose(1, 2, 0).reshape(K, N),
        "summed axes": lax.dot_general(heads, p["output"], (((2, 1), (2, 0)), ((), ()))),
        "halves": [x @ half for half in jnp.split(p["fused"], 2, axis=1)],
        "batched": jnp.einsum("bek,ekn->ben", jnp.stack([x, -x], 1), p["experts"]),
        "grouped": lax.ragged_dot(x, p["experts"], sizes),
        "unrolled": [x @ expert for expert in p["experts"]],
        "chosen": x @ p["experts"][ids[0, 0]],
    }


def test_each_use_runs_on_the_packed_weight():
    (one, w), (two, ws) = packed(), packed(2)
    dense = {
        "table": w,
        "columns": w.T,
        "query": w.reshape(6, 8, K).transpose(0, 2, 1),
        "output": w.reshape(N, 4, 8).transpose(1, 0, 2),
        "fused": ws.reshape(2 * N, K).T,
        "experts": ws.transpose(0, 2, 1),
    }
    weights = dict.fromkeys(dense, one) | {"fused": two, "experts": two.mT}
    shapes = jax.tree.map(lambda leaf: abstract(*leaf.shape), dense)
    apply, quantized = quantize_function(every_use, shapes, X[:2], IDS[:1], weights=weights)
    assert apply.report.share == 1
    assert apply.report.quantized["table"] == "is used in single rows and products and look-ups"
    assert quantized["columns"].shape == (K, N) and quantized["experts"].shape == (2, K, N)
    got, restored = jax.jit(lambda p: (apply(p, X, IDS), apply.dequantize(p)))(quantized)
    assert_close(got, jax.jit(every_use)(dense, X, IDS))
    jax.tree.map(np.testing.assert_array_equal, restored, dense)


def layer(x, w):
    return jnp.tanh(8 * x @ w.T)[..., :K]


wrong_backwards, wrong_forwards = jax.custom_vjp(layer), jax.custom_jvp(layer)
wrong_backwards.defvjp(lambda x, w: (layer(x, w), w), lambda w, g: (g @ w[:K], jnp.zeros_like(w)))
wrong_forwards.defjvp(lambda xs, dots: (layer(*xs), dots[0] @ xs[1][:K].T))


def hands_on(x, w):
    """Returns its weight, as Flax's transforms return a module's state."""
    return jax.checkpoint(jax.jit(lambda x, w: (layer(x, w), w)))(x, w)


def with_gradient(f):
    return jax.jit(jax.value_and_grad(lambda x, w: jnp.sin(f(w, x)).sum()))


def test_scans_and_custom_derivatives_keep_their_values_and_gradients():
    def fn(w, x):
        x, w = lax.scan(hands_on, x, w, reverse=True)
        x = lax.scan(lambda x, w: (wrong_backwards(x, w), None), x, w)[0]
        return wrong_forwards(x, lax.stop_gradient(w)[1])

    weight, dense = packed(2)
    apply, quantized = quantize_function(fn, abstract(2, N, K), X[:1], weights={"params": weight})
    assert_close(with_gradient(apply)(X, quantized), with_gradient(fn)(X, dense))


def test_loops_and_branches_run_under_vmap():
    def fn(w, x, steps):
        x, w = lax.fori_loop(0, steps[1], lambda _, carry: hands_on(*carry), (x, w))
        x = jax.vmap(lambda x, n: lax.fori_loop(0, n, lambda _, x: layer(x, w), x))(x, steps)
        return lax.cond(steps[0] > 1, lambda: layer(x, w), lambda: -x)

    (weight, dense), steps = packed(), np.array([[1, 2, 0], [2, 0, 1]])
    apply, quantized = quantize_function(
        fn, abstract(N, K), X, steps[0], weights={"params": weight}
    )
    got, want = (
        jax.jit(jax.vmap(f, (None, None, 0)))(w, X, steps)
        for f, w in ((apply, quantized), (fn, dense))
    )
    assert_close(got, want)


def test_the_backward_pass_saves_no_copy_of_a_scanned_weight():
    def fn(w, x):
        return lax.scan(lambda x, w: (layer(x, w), None), x, w)[0]

    apply, quantized = quantize_function(fn, abstract(5, N, K), X)
    saved = jax.eval_shape(lambda w: jax.vjp(lambda x: apply(w, x), X)[1], quantized)
    large = [leaf.dtype for leaf in jax.tree.leaves(saved) if leaf.size >= N * K]
    assert large == [np.uint32]


def test_a_linen_transformer_is_rounded_and_stays_trainable():
    nn = pytest.importorskip("flax.linen")

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            x += nn.MultiHeadDotProductAttention(2, use_bias=False)(nn.RMSNorm()(x))
            return x + nn.gelu(nn.Dense(K)(x)), None

    class Transformer(nn.Module):
        @nn.compact
        def __call__(self, ids):
            embed = nn.Embed(K, K)
            stack = nn.scan(nn.remat(Block), {"params": 0}, split_rngs={"params": True}, length=2)
            return embed.attend(stack(name="blocks")(embed(ids), None)[0])

    model, ids = Transformer(), IDS % K
    shapes = jax.eval_shape(model.init, jax.random.key(0), ids)
    dense = jax.tree.map(lambda leaf: random_activations(*leaf.shape, seed=leaf.size) / 6, shapes)
    apply, quantized = quantize_function(model.apply, dense, ids[:1, :2], group_size=32)
    assert set(apply.report.dense) == {
        "params.blocks.RMSNorm_0.scale",
        "params.blocks.Dense_0.bias",
    }
    rounded = jax.jit(apply.dequantize)(quantized)
    for path, error in jax.tree.leaves_with_path(jax.tree.map(relative_error, rounded, dense)):
        assert error < 0.12, path
    trainable, frozen = jquant.nn.partition(quantized)

    def gradient(f, frozen):
        def loss(trainable):
            return jnp.sin(f(jquant.nn.combine(trainable, frozen), ids)).sum()

        return jax.jit(jax.value_and_grad(loss))(trainable)

    dense_frozen = jax.tree.map(
        lambda q, d: d if is_packed(q) else None, quantized, rounded, is_leaf=is_packed
    )
    assert_close(gradient(apply, frozen), gradient(model.apply, dense_frozen))


@pytest.mark.parametrize(
    ("use", "reason"),
    [
        (lambda w, x: x @ w + w.sum(), r"is used by reduce_sum at .*test_function\.py:\d+"),
        (lambda w, x: x @ w @ w.T, "is read along some axes at .* and along others at"),
        (lambda w, x: x @ w[:, :5], "is sliced, and not into equal pieces"),
        (lambda w, x: x @ w[:, ::2], "is sliced with a step"),
        (lambda w, x: x @ w.T.reshape(K, N), "mixes its rows and columns"),
        (lambda w, x: x @ w.astype("int8"), "is cast to int8"),
        (lambda w, x: lax.dot(x.astype("complex64"), w.astype("complex64")), "is cast to complex"),
        (lambda w, x: x[None] @ jnp.broadcast_to(w, (2, K, N)), "is broadcast"),
        (lambda w, x: w.ravel() @ w.ravel(), "takes the place of the activations"),
        (lambda w, x: w.ravel() @ jnp.ones(K * N), "is used as a vector"),
        (lambda w, x: w[IDS, IDS], "not for whole rows"),
        (lambda w, x: w[0] + w[1], "one row at a time"),
        (lambda w, x: (x @ w, w), "is returned by the function"),
        (lambda w, x: x @ lax.cond(x[0, 0] > 0, lambda: w, lambda: -w), "is used by neg"),
        (
            lambda w, x: x @ lax.fori_loop(0, 2, lambda _, w: jnp.ones_like(w), w),
            "changed by a loop",
        ),
        (lambda w, x: x @ jax.nn.relu(w), "is used by max"),
        (lambda w, x: x, "is not used by the example call"),
    ],
)
def test_a_use_that_no_kernel_serves_leaves_the_parameter_dense(use, reason):
    params = {"w": abstract(K, N), "other": abstract(K, 2 * N)}
    apply, quantized = quantize_function(lambda p, x: (use(p["w"], x), x @ p["other"]), params, X)
    assert quantized["w"] is params["w"] and is_packed(quantized["other"])
    with pytest.raises(ValueError, match=f"w must be dense: it .*{reason}"):
        apply(quantized | {"w": quantized["other"]}, X)


def test_a_later_call_that_needs_a_dense_weight_is_refused_by_name():
    def fn(p, x, mode="product"):
        w = p["blocks"][0]
        return {"product": lambda: x @ w, "sum": w.sum, "turned": lambda: w @ w[0]}[mode](), mode

    apply, quantized = quantize_function(fn, {"blocks": [abstract(K, N)]}, X)
    with pytest.raises(ValueError, match=r"blocks\.0 is quantized, but .* is used by reduce_sum"):
        apply(quantized, X, mode="sum")
    with pytest.raises(ValueError, match=r"blocks\.0 is quantized, but .* along other axes"):
        apply(quantized, X, mode="turned")
    with pytest.raises(ValueError, match=r"blocks\.0 is used as a weight \[48, 32\].*\[32, 48\]"):
        apply({"blocks": [random_weight(K, N).pack()]}, X)


def tied_and_head(p, ids):
    return p["activation"](p["table"][ids] * p["gain"]) @ p["head"]


MODEL = {
    "table": abstract(N, K),
    "head": abstract(K, 8),
    "gain": abstract(K),
    "activation": jnp.tanh,
}


def test_the_arguments_choose_what_is_quantized_and_how():
    apply, quantized = quantize_function(
        tied_and_head, MODEL, IDS, encoding="nf4", embedding_bits=8
    )
    assert (quantized["head"].encoding, quantized["table"].bits) == ("nf4", 8)
    assert apply.report.share == (N + 8) / (N + 9)
    assert "1.75% dense: gain is not a matrix" in str(apply.report)
    for options in {"embedding_bits": None}, {"where": lambda path, leaf: path != "table"}:
        apply, quantized = quantize_function(tied_and_head, MODEL, IDS, **options)
        assert list(apply.report.quantized) == ["head"]
    with pytest.warns(UserWarning, match=r"(?s)Most parameters stay dense.*table is used by mul"):
        quantize_function(lambda p: p["table"] * 2 @ p["head"], MODEL)


def test_a_packed_parameter_is_kept():
    weight, dense = packed()
    apply, quantized = quantize_function(lambda w, x: jnp.dot(x, w), weight.T, X)
    assert quantized.packed.tiles is weight.packed.tiles
    assert_close(apply(quantized, X), (X @ dense.T.astype("f8")).astype("f4"))
    with pytest.raises(ValueError, match="params is given quantized, but it is used by exp"):
        quantize_function(jnp.exp, weight)
    with pytest.raises(ValueError, match=r"along other axes .* pass w\.T"):
        quantize_function(lambda w: X @ w, random_weight(K, K).pack())


def test_misuse_is_named():
    with pytest.raises(ValueError, match="weights names 'tabel', which is no path"):
        quantize_function(tied_and_head, MODEL, IDS, weights={"tabel": None})
    with pytest.raises(TypeError, match=r"weights\['table'\] must be a QuantizedArray"):
        quantize_function(tied_and_head, MODEL, IDS, weights={"table": X})
    with pytest.raises(TypeError, match="shardings must hold NamedSharding"):
        quantize_function(tied_and_head, MODEL, IDS, shardings=P())


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_weight_is_split_as_its_parameter(kind):
    if jax.device_count() < 2:
        pytest.skip("needs two devices")

    def fn(p, x):
        return jnp.einsum("bd,dnh->bnh", x, p["query"]) * p["gain"]

    mesh, (weight, w) = jax.make_mesh((2,), ("model",), (kind,)), packed()
    dense = {"query": w.T.reshape(K, 6, 8), "gain": X[0, :8]}
    shardings = {"query": NamedSharding(mesh, P(None, "model")), "gain": NamedSharding(mesh, P())}
    apply, quantized = quantize_function(
        fn, dense, X, shardings=shardings, weights={"query": weight}
    )
    assert quantized["query"].sharding.spec == P(None, "model")
    assert quantized["gain"].sharding == shardings["gain"]
    got = jax.jit(apply)(quantized, X)
    assert got.sharding.is_equivalent_to(shardings["query"], 3)
    assert_close(got, jax.jit(fn)(dense, X))
    # Two devices would cut the one group of inputs, so they split the outputs.
    by_inputs = abstract(K, 6, 8).update(sharding=NamedSharding(mesh, P("model")))
    _, query = quantize_function(lambda w: jnp.einsum("bd,dnh->bnh", X, w), by_inputs)
    assert query.sharding.spec == P(None, "model")


@pytest.mark.kernel
def test_on_a_gpu_an_einsum_is_a_direct_product_between_reshapes():
    def operations(f, *args):
        with jquant.gpu_target("sm_90"):
            text = lower_for_cuda(f, *args)
        names = re.findall(r"stablehlo\.(custom_call @\w+|\w+)", text)
        return collections.Counter(name for name in names if name != "reshape")

    def fn(w, x):
        return jnp.einsum("btd,ndh->btnh", x, w.astype(x.dtype))

    x = abstract(1, 2, 128, dtype="bfloat16")
    apply, weight = quantize_function(fn, abstract(2, 128, 64), x)
    direct = operations(lambda w, x: jquant.matmul(x, w.T), weight, x)
    assert direct["custom_call @mosaic_gpu_v2"] == 1
    assert operations(apply, weight, x) == direct


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 70])
def test_a_converted_function_runs_on_the_kernels(rows):
    def forward(p, ids, numpy=jnp):
        x = numpy.einsum("td,ndh->tnh", p["table"][ids], p["heads"]).reshape(len(ids), -1)
        return numpy.tanh(x @ p["layers"][1]) @ p["table"].T

    rng, shapes = np.random.default_rng(0), {"table": (192, 256), "heads": (2, 256, 64)}
    shapes["layers"] = 2, 128, 256
    params = {name: np.float16(rng.normal(0, 0.1, shape)) for name, shape in shapes.items()}
    ids = rng.integers(0, 192, rows, np.int32)
    apply, quantized = quantize_function(forward, params, ids)
    assert count_kernels(apply, quantized, ids) >= 3
    rounded = jax.tree.map(np.float64, apply.dequantize(quantized))
    assert relative_error(jax.jit(apply)(quantized, ids), forward(rounded, ids, np)) < 2**-8
