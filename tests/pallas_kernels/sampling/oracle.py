"""Float64 NumPy answers, and rows that are hard to sample from."""

import jax.numpy as jnp
import numpy as np
from scipy import stats


def kept(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """Which tokens of one row the filters keep, straight from the definition."""
    logits = np.asarray(logits).astype(np.float64)
    negated, inverse, counts = np.unique(-logits, return_inverse=True, return_counts=True)
    z = (negated[0] - negated) / temperature
    keep = (np.cumsum(counts) - counts < (top_k or logits.size)) & (z > -np.inf)
    mass = keep * np.exp(z) * counts
    keep &= (np.cumsum(mass) - mass < top_p * mass.sum()) | (top_p >= 1)
    keep &= z >= (np.log(min_p) if min_p else -np.inf)
    keep[0] = True
    return keep[inverse]


def probabilities(logits, temperature=1.0, **filters):
    """The filtered distribution of one row."""
    logits = np.asarray(logits).astype(np.float64)
    p = np.exp((logits - logits.max()) / temperature) * kept(logits, temperature, **filters)
    return p / p.sum()


def check_logprobs(logits, tokens, logprobs, **settings):
    """Within 1e-5 of float64, for the rows of `logits`; a setting may have a value for each."""
    for i, (row, token, logprob) in enumerate(zip(logits, tokens, logprobs, strict=True)):
        own = {name: np.broadcast_to(v, len(logits))[i].item() for name, v in settings.items()}
        if token < 0 or own.get("temperature") == 0 or row.max() == np.inf:
            np.testing.assert_equal(logprob, np.nan if token < 0 else 0)
            continue
        # Float32 may put the cut one token off where a mass lies within 1e-6 of top_p.
        top_p = own.get("top_p", 1)
        cuts = [own | {"top_p": top_p + margin * (top_p < 1)} for margin in (-1e-6, 1e-6)]
        with np.errstate(divide="ignore"):
            most, least = (np.log(probabilities(row, **cut)[token]) for cut in cuts)
        assert least - 1e-5 <= logprob <= (most if most > -np.inf else 0) + 1e-5, (i, own)


def chi_square(tokens, p):
    """The p-value of the draws under the distribution `p`; none may fall outside its support."""
    tokens = np.ravel(tokens)
    assert tokens.min() >= 0
    seen, expected = np.bincount(tokens, minlength=p.size), p * tokens.size
    assert seen[p == 0].sum() == 0, "a token outside the kept set was drawn"
    order = np.argsort(p, kind="stable")[(p == 0).sum() :]
    pools = (np.cumsum(expected[order][::-1])[::-1] - 1e-6) // 20  # Rare tokens share a bin.
    _, bins = np.unique(pools, return_inverse=True)
    assert bins.max() > 0, "one bin tests nothing"
    return stats.chisquare(np.bincount(bins, seen[order]), np.bincount(bins, expected[order]))[1]


def independence(a, b, classes=8):
    """The p-value of the claim that two equally long sequences of class numbers are independent."""
    table = np.bincount(np.ravel(a) * classes + np.ravel(b), minlength=classes**2)
    return stats.chi2_contingency(table.reshape(classes, classes)).pvalue


def bfloat16_values(x):
    return np.asarray(x, np.float32).astype(jnp.bfloat16).astype(np.float32)


def awkward_rows(rows, vocab, seed=0):
    """Sixteen kinds of row in turn: flat, peaked, tied, masked, sorted, huge, tiny and broken."""
    rng = np.random.default_rng(seed)

    def row(kind):
        x, ranks = rng.standard_normal(vocab), np.arange(1.0, vocab + 1)

        def keep(count, fill):
            return np.where(rng.permutation(vocab) < count, x, fill)

        return [
            lambda: x,
            lambda: 5 * x,
            lambda: bfloat16_values(2 * x),
            lambda: np.round(x),
            lambda: 0 * x,
            lambda: -1.3 * np.log(rng.permutation(ranks)),
            lambda: -np.log(ranks),
            lambda: 3000 * np.log(ranks),
            lambda: keep(7, -np.inf),
            lambda: keep(30, -3e38),
            lambda: 1e4 + x,
            lambda: 1e-20 * x,
            lambda: 1e30 * x,
            lambda: keep(vocab - 2, np.inf),
            lambda: keep(vocab - 1, np.nan),
            lambda: keep(rng.integers(2), -np.inf),
        ][kind]()

    return np.stack([row(i % 16) for i in range(rows)]).astype(np.float32)


def random_settings(rows, seed=0):
    """Keyword arguments for `sample`, different in every row."""
    rng = np.random.default_rng(seed)

    def pick(dtype, *options):
        return rng.choice(np.array(options, dtype), rows)

    return {
        "temperature": pick(np.float32, 1, 1, 1, 1, 0.7, 0.7, 0.3, 2, 0.01, 100, 0),
        "top_k": pick(np.int32, 0, 0, 0, 0, 1, 2, 20, 50, 1000, 20000, 2**31 - 1),
        "top_p": pick(np.float32, 1, 1, 0.999, 0.953, 0.907, 0.811, 0.503, 0.107, 1e-4, 0),
        "min_p": pick(np.float32, 0, 0, 0, 0, 0, 0, 0.001, 0.11, 1),
        "step": rng.integers(0, 2**31, rows, np.int32),
        "seed": rng.integers(0, 2**64, rows, np.uint64),
    }
