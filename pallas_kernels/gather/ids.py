"""Row ids, read as `jnp.take` reads them: negative ones count from the end."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

_INT32 = np.iinfo(np.int32)


def as_ids(ids: ArrayLike) -> jax.Array:
    """Integer ids of any width as int32. One that does not fit stays out of range."""
    array = ids if isinstance(ids, jax.Array) else np.asarray(ids)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        if array.size or hasattr(ids, "dtype"):  # NumPy reads an empty list as floats.
            raise TypeError(f"ids must be integers; got {array.dtype}.")
    elif not np.can_cast(array.dtype, np.int32):
        lowest = max(_INT32.min, np.iinfo(array.dtype).min)
        array = array.clip(array.dtype.type(lowest), array.dtype.type(_INT32.max))
    return jnp.asarray(array, jnp.int32)


def resolve_ids(ids: jax.Array, rows: int) -> tuple[jax.Array, jax.Array]:
    """A row that is safe to read for each id, and whether the id is in range."""
    wrapped = jnp.where(ids < 0, ids + np.int32(rows), ids)
    row = jnp.minimum(jnp.maximum(wrapped, np.int32(0)), np.int32(rows - 1))
    return row, row == wrapped
