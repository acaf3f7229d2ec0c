"""Reads a checkpoint's entries in several threads, where a GPU repacks them."""

import collections
import itertools
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import jax

from jquant.packed import meshes
from pallas_kernels import has_gpu

Value = TypeVar("Value")

_THREADS = 8
_BYTES_AHEAD = 2**31  # The most data that is being read, or is read and not yet yielded.


def loads_onto_gpu() -> bool:
    """Whether new arrays go to the default GPU, in this thread and in any other."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return has_gpu() and chosen is None and meshes.find_mesh() is None


def read_ahead(
    read: Callable[[str], Value], sizes: Mapping[str, int]
) -> Generator[Value, None, None]:
    """As ``map(read, sizes)``. Reading, copying to the GPU and compiling then overlap.

    Without a GPU, entries are read one at a time: repacking already uses the cores and the memory.
    """
    if not loads_onto_gpu():
        yield from map(read, sizes)
        return
    started: collections.deque[tuple[int, Future[Value]]] = collections.deque()
    with ThreadPoolExecutor(_THREADS) as pool:
        try:
            for name, offset in zip(sizes, itertools.accumulate(sizes.values()), strict=True):
                while started and offset - started[0][0] > _BYTES_AHEAD:
                    yield started.popleft()[1].result()
                started.append((offset, pool.submit(read, name)))
            while started:
                yield started.popleft()[1].result()
        finally:
            pool.shutdown(cancel_futures=True)
