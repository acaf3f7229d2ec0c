"""Programmatic dependent launch: a kernel starts while the one before it is still ending.

A kernel that calls `wait` is launched that way, and must not touch global memory before the call.
Under jax 0.11 this gains nothing: XLA's command buffers hold each kernel in a graph of its own.
"""

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target


def is_on() -> bool:
    is_hopper = target.compute_capability() == target.HOPPER and not target.interpreting()
    return is_hopper and jax.__version_info__ >= (0, 12)


def wait() -> None:
    """Waits until the kernel before has ended, and its writes can be seen."""
    if is_on():
        plgpu.griddepcontrol_wait()


def start_next() -> None:
    """Lets the next kernel start once every block has called this, and not only when all end."""
    if is_on():
        plgpu.griddepcontrol_launch_dependents()
