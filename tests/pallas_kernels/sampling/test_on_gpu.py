"""The sampling kernel on a GPU, at a model's vocabulary."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jquant
import pallas_kernels
from pallas_kernels.sampling.plan import Plan
from tests.pallas_kernels.sampling import oracle
from tests.pallas_kernels.sampling.internals import as_settings, kept, on_jnp_path, on_kernel
from tests.support.repeats import repeats

pytestmark = pytest.mark.gpu

VOCAB = 151936
sample = functools.partial(jquant.sample, implementation="mosaic_gpu")
top_p_sampling = functools.partial(pallas_kernels.top_p_sampling, implementation="mosaic_gpu")


def logits_like(kind):
    rng = np.random.default_rng(0)
    normal = rng.standard_normal(VOCAB)
    return {
        "flat": 2 * normal,
        "tied": oracle.bfloat16_values(2 * normal),
        "zipf": -1.3 * np.log(rng.permutation(VOCAB) + 1),
        "near-equal": 1e-3 * normal,
    }[kind].astype(np.float32)


def many_draws(row, rows=1024, steps=1024, **settings):
    """[steps, rows] tokens; row i has the seed i."""
    logits, seeds = jnp.broadcast_to(row, (rows, row.size)), jquant.key(np.arange(rows))
    return np.asarray(
        _over_steps(logits, seeds, jnp.arange(steps), jquant.sampling.check_settings(**settings))
    )


@jax.jit
def _over_steps(logits, seeds, steps, settings):
    return jax.lax.map(lambda step: sample(logits, seeds, step=step, **settings), steps)


def test_a_million_draws_follow_each_filter_and_their_combinations():
    cases = [
        ("zipf", {}),
        ("near-equal", {}),
        ("zipf", {"top_p": 0.95}),
        ("flat", {"top_p": 0.9}),
        ("tied", {"top_p": 0.1}),
        ("flat", {"top_k": 50}),
        ("flat", {"min_p": 0.05}),
        ("tied", {"top_k": 50, "top_p": 0.8, "temperature": 0.7}),
        ("zipf", {"top_k": 1000, "min_p": 0.001}),
        ("flat", {"top_p": 0.5, "min_p": 0.02}),
        ("zipf", {"top_k": 1000, "top_p": 0.9, "min_p": 0.002, "temperature": 1.5}),
    ]
    for kind, settings in cases:
        row = logits_like(kind)
        p_value = oracle.chi_square(
            many_draws(row, **settings), oracle.probabilities(row, **settings)
        )
        print(f"chi-square, {kind} {settings}: p = {p_value:.3f}")
        assert p_value > 1e-3, (kind, settings)


def test_neighbouring_seeds_steps_and_ids_are_independent():
    tokens = many_draws(np.zeros(VOCAB, np.float32))
    assert len(np.unique(tokens)) > 0.998 * VOCAB  # All but exp(-2^20 / VOCAB) of them.
    views = {"lane": tokens % 8, "slot": tokens // 128 % 8, "tile": tokens * 8 // VOCAB}
    for name, t in views.items():
        pairs = {
            "seed + 1": (t[:, ::2], t[:, 1::2]),
            "seed + 4": (t[:, ::8], t[:, 4::8]),
            "step + 1": (t[::2], t[1::2]),
            "seed + 1 against step + 1": (t[::2, 1::2], t[1::2, ::2]),
        }
        for neighbours, (a, b) in pairs.items():
            assert oracle.independence(a, b) > 1e-4, (name, neighbours)
    assert oracle.independence(views["lane"], views["slot"]) > 1e-4


@pytest.mark.parametrize(
    ("vocab", "dtype", "plan"),
    [
        (VOCAB, "float32", None),
        (VOCAB, "float32", Plan(15, 5, resident=True)),
        (VOCAB, "bfloat16", Plan(8, 2, resident=True)),
        (VOCAB, "float32", Plan(3, 3, resident=False)),
        (VOCAB, "float16", Plan(1, 6, resident=False, cache_maxima=False)),
        (50257, "bfloat16", None),
        (2**20 + 7, "float32", None),
    ],
    ids=str,
)
def test_every_plan_gives_the_tokens_and_kept_sets_of_the_jnp_path(vocab, dtype, plan):
    rows = 64 if vocab <= VOCAB else 16
    logits = jnp.asarray(oracle.awkward_rows(rows, vocab)).astype(dtype)
    for seed in range(repeats(4)):
        settings = as_settings(rows, **oracle.random_settings(rows, seed))
        got, want = on_kernel(logits, settings, plan, extra="cut"), on_jnp_path(logits, settings)
        np.testing.assert_array_equal(got.token, want.token)
        # Two exponential functions may disagree about the last token of a long, flat nucleus.
        got_count, want_count = (kept(logits, draw.cut).sum(1) for draw in (got, want))
        assert (abs(got_count - want_count) <= want_count // 10_000)[want.token >= 0].all()


@pytest.mark.parametrize("plan", [Plan(2, 2, resident=True), Plan(1, 2, resident=False)], ids=str)
def test_pipeline_of_log_probabilities(plan):
    """Small enough for the sanitizers."""
    logits, settings = oracle.awkward_rows(4, 8320), as_settings(4, range(4), top_p=0.953)
    got = jax.device_get(on_kernel(logits, settings, plan, extra="logprob"))
    oracle.check_logprobs(logits, got.token, got.logprob, top_p=0.953)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_log_probabilities_follow_float64_at_every_batch_size(dtype):
    logits, named = (
        oracle.awkward_rows(64, VOCAB).astype(jnp.dtype(dtype)),
        oracle.random_settings(64),
    )
    named["top_k"][:32] = 0
    tokens, logprobs = jax.device_get(sample(logits, **named, return_logprobs=True))
    np.testing.assert_array_equal(tokens, sample(logits, **named))
    filters = {name: named[name] for name in ("temperature", "top_k", "top_p", "min_p")}
    oracle.check_logprobs(logits, tokens, logprobs, **filters)
    for row in range(repeats(16)):
        alone = sample(logits[row], **{n: v[row] for n, v in named.items()}, return_logprobs=True)
        np.testing.assert_array_equal(alone, (tokens[row], logprobs[row]))


def test_soak_of_log_probabilities():
    """Back-to-back calls give the same bits, and the tokens of a call without them."""
    logits = jnp.asarray(oracle.awkward_rows(16, VOCAB)[np.arange(128) % 7])
    draw = jax.jit(functools.partial(sample, top_p=0.95, return_logprobs=True))
    first = draw(logits, 0)
    np.testing.assert_array_equal(first[0], sample(logits, 0, top_p=0.95))
    same = jax.jit(lambda draws: (draws[0] == first[0]).all() & (draws[1] == first[1]).all())
    assert all(jax.device_get([same(draw(logits, 0)) for _ in range(repeats(5000))]))


def test_a_token_does_not_depend_on_the_batch():
    logits, settings = oracle.awkward_rows(128, VOCAB), oracle.random_settings(128)
    tokens = np.asarray(sample(logits, **settings))
    order = np.random.default_rng(0).permutation(128)
    for size in (1, 16, 128):
        for rows in order.reshape(-1, size):
            own = {name: value[rows] for name, value in settings.items()}
            np.testing.assert_array_equal(sample(logits[rows], **own), tokens[rows])


def test_more_rows_than_a_grid_axis_and_more_values_than_an_int32():
    for rows, vocab in [(70_000, 12_288), (15_000, VOCAB)]:
        wanted = jnp.arange(rows) * 7919 % vocab
        peaks = jax.jit(
            lambda w, v=vocab: jnp.where(jnp.arange(v) == w[:, None], 99, 0).astype("bfloat16")
        )
        np.testing.assert_array_equal(sample(peaks(wanted), 0, top_p=0.9), wanted)


@pytest.mark.parametrize("batch", [1, 16])
def test_top_p_sampling_repeats_itself_among_other_work(batch):
    rng = np.random.default_rng(batch)
    matrix = jnp.asarray(rng.standard_normal((1024, 1024)), jnp.float32)
    for spread in (3, 1e-3):
        probs = jax.nn.softmax(jnp.asarray(spread * rng.standard_normal((batch, VOCAB)), "float32"))
        for top_p in (0.5, 0.8, 0.95, 1.0):
            top_ps, seeds = np.full(batch, top_p), rng.integers(0, 2**62, (batch, 1))

            def run(steps, probs=probs, top_ps=top_ps, seeds=seeds):
                ids = []
                for step in steps:
                    matrix @ matrix
                    ids.append(top_p_sampling(probs, top_ps, seeds + 4 * step)[1])
                return np.array(jax.device_get(ids))

            ids = run(range(repeats(100)))
            np.testing.assert_array_equal(run(range(repeats(100))), ids)
            assert (run([0] * repeats(20)) == ids[0]).all()
            assert len(np.unique(ids[:, 0])) > 10
            first = np.asarray(probs[0], np.float64)
            ahead = [first[first > first[token]].sum() for token in ids[:, 0, 0]]
            assert max(ahead) < top_p * first.sum()


def test_top_p_sampling_follows_the_nucleus():
    row = np.asarray(jax.nn.softmax(logits_like("zipf")))
    probs = jnp.broadcast_to(row, (1024, VOCAB))
    seeds = 2**40 + 4 * np.arange(1024 * 256).reshape(256, 1024, 1)
    for top_p in (0.5, 0.8, 0.95, 1.0):
        ids = jax.device_get(
            [top_p_sampling(probs, top_p, seed)[1] for seed in seeds[: repeats(256)]]
        )
        nucleus = oracle.probabilities(np.log(row.astype(np.float64)), top_p=top_p)
        assert oracle.chi_square(ids, nucleus) > 1e-3
