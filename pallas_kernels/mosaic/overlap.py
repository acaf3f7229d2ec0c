"""Programmatic dependent launch: a kernel starts while the one before it is still ending.

A kernel that calls `wait` is launched that way, and must not touch global memory before the call,
but for what `target.constant_weights` covers.
Under jax 0.11 this gains nothing: XLA's command buffers hold each kernel in a graph of its own.
"""

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target

_HALF_SHARED_BYTES = 114 * 1024  # Of a Hopper multiprocessor's. Each block takes a kilobyte more.


def is_on() -> bool:
    is_hopper = target.compute_capability() == target.HOPPER and not target.interpreting()
    return is_hopper and jax.__version_info__ >= (0, 12)


def is_early() -> bool:
    """Whether a step's kernels start the next one at once, which loads its first weights.

    Ask while tracing. Inline code runs later, at lowering, where the answer is always no.
    """
    return is_on() and target.has_constant_weights()


def least_shared_bytes(blocks: int) -> int:
    """What a block should take, to have a multiprocessor to itself where there are enough.

    Blocks that start early go to the first ones that fall free, as many to each as fit.
    """
    return _HALF_SHARED_BYTES if is_early() and blocks <= target.multiprocessors() else 0


def wait() -> None:
    """Waits until the kernel before has ended, and its writes can be seen."""
    if is_on():
        plgpu.griddepcontrol_wait()


def start_next() -> None:
    """Lets the next kernel start once every block has called this, and not only when all end."""
    if is_on():
        plgpu.griddepcontrol_launch_dependents()
