"""Shortens the wait for a GPU's first tokens, by compiling programs side by side."""

import collections
import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from jquant import sampling
from jquant.generation import steps
from jquant.generation.edits import bias_entries
from jquant.generation.requests import Request
from jquant.models import programs
from jquant.models.decoder import Decoder
from jquant.packed import meshes
from pallas_kernels import Implementation

# For each kind of model: the keys of `side_by_side`, and the sizes of its pools of pages.
_compiled: dict[Hashable, set[Hashable]] = collections.defaultdict(set)
_pools: dict[Hashable, set[int]] = collections.defaultdict(set)


def sampling_key(requests: Sequence[Request], logprobs: steps.Logprobs) -> Hashable:
    """What, besides shapes, decides the programs that draw their tokens."""
    return logprobs, bias_entries(requests), jax.tree.structure(requests[0].processor)


def known_pools(decoder: Decoder) -> set[int]:
    """The pools that this kind of model has run with. A CPU compiles quickly, and records none."""
    return set() if steps.steps_per_call() == 1 else _pools[decoder.kind]


def side_by_side(decoder: Decoder, work: Mapping[Hashable, Callable[[], object]]) -> None:
    """Compiles the programs that each function calls, unless that was done under its key before.

    They are compiled for arrays that are on no device in particular, so a model that the user has
    placed gains nothing by it.
    """
    if steps.steps_per_call() == 1 or not isinstance(decoder.norm, jax.Array):
        return
    if decoder.norm.committed or meshes.find_mesh() is not None:
        return
    done = _compiled[decoder.kind]
    if new := [key for key in work if key not in done]:
        with programs.compiling_only():
            for key in new:
                work[key]()
        done.update(new)


@contextlib.contextmanager
def compiling_the_sampler(
    vocab_size: int, dtype: DTypeLike, implementation: Implementation | None
) -> Iterator[None]:
    """While weights load, compiles the one large program that depends on no prompt.

    It is for one request, the usual first call. Another thread does it, which also imports Mosaic
    and starts the compilers.
    """

    def compile_it() -> None:
        floats, integers = jax.device_put((np.ones(1, np.float32), np.ones(1, np.int32)))
        sampler = steps.Sampler(sampling.key([0]), floats, integers, floats, floats)
        scores: Any = jax.ShapeDtypeStruct((1, vocab_size), dtype)
        with programs.compiling_only():
            steps.draw_tokens(scores, sampler, jax.device_put(np.int32(0)), False, implementation)

    with ThreadPoolExecutor(1) as pool:
        if steps.steps_per_call() > 1:
            pool.submit(compile_it)  # The real call reports any error.
        yield
