"""Extends a function of ``[rows, vocab]`` to any batch shape, to `jax.vmap` and to meshes."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from pallas_kernels.sampling.settings import Draw, Settings
from pallas_kernels.shard_mapping import open_axes, split_rows, vary_alike

Sampler = Callable[[jax.Array, Settings], Draw]

# How many trailing axes of each setting belong to one row.
_ROW_AXES = Settings(temperature=0, top_k=0, top_p=0, min_p=0, step=0, stream=0, seed=1)


def over_batch(sample_rows: Sampler, values: jax.Array, settings: Settings) -> Draw:
    """Samples from ``values[*batch, vocab]``; the settings broadcast against `batch`."""

    @jax.custom_batching.custom_vmap
    def sample(values: jax.Array, settings: Settings) -> Draw:
        settings = jax.tree.map(
            functools.partial(_broadcast, values.shape[:-1]), settings, _ROW_AXES
        )
        return _on_each_device(functools.partial(_as_rows, sample_rows), values, settings)

    @sample.def_vmap
    def _fold_into_batch(
        size: int, mapped: list[Any], values: jax.Array, settings: Settings
    ) -> tuple[Draw, Draw]:
        if not mapped[0]:
            values = jnp.broadcast_to(values, (size, *values.shape))

        def align(setting: jax.Array, is_mapped: bool, row_axes: int) -> jax.Array:
            missing = values.ndim - 1 + row_axes - setting.ndim
            return jnp.expand_dims(setting, range(1, 1 + missing)) if is_mapped else setting

        draw = sample(values, jax.tree.map(align, settings, mapped[1], _ROW_AXES))
        return draw, jax.tree.map(lambda _: True, draw)

    return sample(*lax.stop_gradient((values, settings)))


def _broadcast(batch: tuple[int, ...], setting: jax.Array, row_axes: int) -> jax.Array:
    """Gives a setting the batch's shape. A scalar is left alone, which saves a launch."""
    if setting.ndim == row_axes:
        return setting
    shape = (*batch, *setting.shape[setting.ndim - row_axes :])
    return jnp.broadcast_to(setting, shape)


def _as_rows(sample_rows: Sampler, values: jax.Array, settings: Settings) -> Draw:
    *batch, vocab = values.shape

    def flatten(setting: jax.Array, row_axes: int) -> jax.Array:
        split = setting.ndim - row_axes
        return setting.reshape(math.prod(setting.shape[:split]), *setting.shape[split:])

    values = values.reshape(math.prod(batch), vocab)
    draw = sample_rows(*vary_alike((values, jax.tree.map(flatten, settings, _ROW_AXES))))
    return jax.tree.map(lambda result: result.reshape(batch), draw)


def _on_each_device(sample: Sampler, values: jax.Array, settings: Settings) -> Draw:
    """Under a mesh, gives each device whole rows: no compiler can split a kernel or a search."""
    meshes = [jax.typeof(x).sharding.mesh for x in (values, *settings)]
    mesh = next((m for m in (jax.sharding.get_abstract_mesh(), *meshes) if not m.empty), None)
    if mesh is None or not (free := open_axes(mesh)):
        return sample(values, settings)

    def spec(x: jax.Array, row_axes: int, axes: list[tuple[str, ...]]) -> P:
        return P(*(names or None for names in axes)) if x.ndim > row_axes else P()

    def specs(axes: list[tuple[str, ...]]) -> tuple[P, Settings]:
        return jax.tree.map(functools.partial(spec, axes=axes), (values, settings), (1, _ROW_AXES))

    explicit = [_names(entry) for entry in jax.typeof(values).sharding.spec[: values.ndim - 1]]
    arguments = values, settings
    if mesh.explicit_axes:
        shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs(explicit))
        arguments = jax.sharding.reshard(arguments, shardings)
    in_specs = specs(split_rows(mesh, values.shape[:-1], explicit, mesh.auto_axes))
    options: dict[str, Any] = {"mesh": mesh, "in_specs": in_specs, "axis_names": set(free)}
    return jax.shard_map(sample, out_specs=in_specs[0], **options)(*arguments)


def _names(entry: str | tuple[str, ...] | None) -> tuple[str, ...]:
    return (entry,) if isinstance(entry, str) else entry or ()
