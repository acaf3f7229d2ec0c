"""Ways into the sampler below its public function."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.sampling import arguments, bins, census, noise, search, xla
from pallas_kernels.sampling.levels import level_of, top_level, value_of
from pallas_kernels.sampling.mass import OFFSET, FixedPoint
from pallas_kernels.sampling.row import Point, Summary, Survey, Winner
from pallas_kernels.sampling.settings import Logits, Settings


def as_settings(rows, seed, step=0, temperature=1, top_k=0, top_p=1, min_p=0):
    """One value of each setting per row; `seed` holds one seed per row."""
    values = (temperature, top_k, top_p, min_p, step, 0)
    per_row = [np.full(rows, v, dtype) for v, dtype in zip(values, "fiffii", strict=True)]
    return Settings(*per_row, arguments.seed_words(np.asarray(seed, np.uint64)))


@functools.partial(jax.jit, static_argnames="scale")
def on_jnp_path(values, settings, scale=Logits):
    return xla.sample_rows(values, settings, scale=scale, extra="cut")


@functools.partial(jax.jit, static_argnames=("plan", "scale", "extra"))
def on_kernel(values, settings, plan=None, scale=Logits, extra=None):
    from pallas_kernels.sampling import kernel

    return kernel.sample_rows(values, settings, scale=scale, extra=extra, plan=plan)


def kept(values, cut):
    return np.asarray(values, np.float32) > np.asarray(value_of(cut))[:, None]


class DenseRow:
    """`row.HistogramRow` in jnp, so that a CPU can run the kernel's search thousands of times."""

    PASSES = ("gumbel_max", "count_groups", "weigh", "probe", "survey")

    def __init__(self, x, settings):
        self.temperature, key = settings.temperature, settings.key()
        self.x, self.vocab, self.tiles = x, x.size, xla._as_tiles(x)
        self.ids = jnp.arange(x.size, dtype=jnp.int32)
        self.gumbel, self.holders = (
            noise.gumbel(key, self.ids),
            noise.group_minimum(key, self.ids)[1],
        )
        self.passes = jax.new_ref(jnp.zeros(len(self.PASSES), jnp.int32))

    def summarize(self, scale):
        top, maxima = top_level(self.x).max(), self.tiles.max(1)
        scores = scale.log2_weight(self.x) + self.gumbel
        scores = jnp.where(self.holders == self.ids, scores, -jnp.inf)
        score, level = scores.max(), level_of(self.x[scores.argmax()])
        low = jnp.where(maxima > -jnp.inf, maxima, jnp.inf).min()
        return Summary(top, low, score - scale.log2_weight(value_of(top)), level)

    def first_above(self, level):
        return jnp.argmax(self.x > value_of(level))

    def gumbel_max(self, scale, floor, threshold):
        self.passes[0] += 1
        scores = scale.log2_weight(self.x) + self.gumbel
        # The kernel may or may not see a token under the threshold; this sees every other one.
        seen = (self.x > value_of(floor)) & ((scores >= threshold) | (self.ids % 2 == 0))
        scores = jnp.where(seen, scores, -jnp.inf)
        token = jnp.argmax(scores)
        return Winner(scores[token], token, level_of(jnp.where(seen, self.x, -jnp.inf)[token]))

    def count_groups(self, cuts):
        self.passes[1] += 1
        return [jnp.sum(self.tiles.max(1) > cut) for cut in cuts]

    def weigh(self, scale, level):
        self.passes[2] += 1
        return self._mass(scale, level), self._mass(scale, jnp.int32(scale.bottom))

    def probe(self, scale, levels):
        self.passes[3] += 1
        counts = [jnp.sum(self.x > value_of(level)) for level in levels]
        masses = [self._mass(scale, level) for level in levels]
        least = jnp.where(self.x > value_of(levels[0]), self.x, jnp.inf).min()
        return list(map(Point, levels, counts, masses)), level_of(least)

    def gumbel_max_and_weigh(self, scale, floor, threshold, level):
        masses = self._mass(scale, level), self._mass(scale, jnp.int32(scale.bottom))
        return self.gumbel_max(scale, floor, threshold), *masses

    def summarize_and_count(self, scale):
        samples = self.x[census.sample_tokens(jnp.arange(census.SAMPLES), self.vocab)]
        grid = census.Grid.around(samples.min(), samples.max(), self.temperature)
        places = jnp.clip(grid.fraction(self.tiles.ravel()), 0, 1) * (bins.BINS - 1) + OFFSET
        find_share = functools.partial(census.find_share, bins.bin_sums(places, 1))
        return self.summarize(scale), census.Census(grid, find_share)

    def drop_histogram(self):
        pass

    def gumbel_max_and_survey(self, scale, threshold, within):
        winner, survey = self.gumbel_max(scale, within.low, threshold), self.survey(scale, within)
        survey = survey._replace(least=within.low + 1, most=within.high)
        return winner, survey, self._mass(scale, jnp.int32(scale.bottom))

    def survey(self, scale, within):
        self.passes[4] += 1
        x, levels = self.x, level_of(self.x)
        inside = (levels > within.low) & (levels <= within.high)
        amounts = jnp.where(inside, jnp.rint(scale.weight(x) * within.units), 0).astype(jnp.int32)
        return Survey(
            self._mass(scale, within.low),
            self._mass(scale, within.high),
            level_of(jnp.where(inside, x, jnp.inf).min()),
            level_of(jnp.where(inside, x, -jnp.inf).max()),
            jnp.where(inside, bins.grain_of(x), jnp.inf).min(),
            lambda wanted, _: bins.find_bin(
                bins.bin_sums(within.place(x, OFFSET), amounts), wanted
            ),
        )

    def _mass(self, scale, level):
        return xla._mass_above(FixedPoint(self.vocab), self.tiles, scale.weight(self.tiles), level)


@functools.partial(jax.jit, static_argnames=("scale", "extra"))
def on_search(values, settings, scale=Logits, extra=None):
    """The draws, and how many passes of each kind they took."""

    def one_row(args):
        x, own = args
        row = DenseRow(x, own)
        return search.sample_row(row, own, scale, extra), row.passes[...]

    return jax.lax.map(one_row, (values, settings))
