"""Joins a row's splits inside their cluster, which saves the launch of `join.py`. Below Pallas.

Each block owns an equal run of the features. Every block sends each owner its heads' log masses,
and its means of that owner's features. The owner weighs them in a fixed order.

    inbox: | mbarrier, 16 bytes | from split 0: log masses, feature 0, feature 1 ... | split 1 ... |

Each of those entries has a float32 for every head. The interpreter uses `join.py`.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import vector

from pallas_kernels.attention.new_token import padded
from pallas_kernels.attention.share import Share
from pallas_kernels.attention.slabs import slab_starts
from pallas_kernels.attention.softmax import MATRIX
from pallas_kernels.mosaic import inbox, ptx
from pallas_kernels.mosaic.floats import PairMath, add_up, sigmoid, widen
from pallas_kernels.mosaic.helpers import SLAB

_QUAD = 4  # The lanes that share a row of an accumulator. Each holds two of eight heads.


@dataclasses.dataclass(frozen=True)
class ClusterJoin:
    """`splits` is a power of two."""

    splits: int
    group: int
    head_dim: int

    @property
    def _owned(self) -> int:
        """A block's rows of the means. Where slabs overlap, a feature has two."""
        return len(slab_starts(self.head_dim)) * SLAB // self.splits

    @property
    def _floats(self) -> int:
        return self.splits * (1 + self._owned) * padded(self.group)

    def scratch(self) -> Any:
        return plgpu.SMEM((inbox.HEADER_BYTES // 4 + self._floats,), jnp.float32)

    def start(self, inbox_smem: Any) -> None:
        @plgpu.inline_mgpu(arg_types=(ptx.REF,))
        def start(_: Any, smem: ir.Value) -> None:
            inbox.open_to_cluster(ptx.shared_address(smem), 4 * self._floats)

        start(inbox_smem)

    def finish(
        self,
        share: Share,
        sums: tuple[jax.Array, jax.Array],
        inbox_smem: Any,
        gate_gmem: Any | None,
        out_gmem: Any,
    ) -> None:
        """From `Sums.finish` to this block's part of ``[batch, heads, head_dim]``."""
        gates = [] if gate_gmem is None else [gate_gmem]
        kinds = MATRIX, MATRIX.reduce(0), ptx.SCALAR, ptx.SCALAR, ptx.REF, ptx.REF

        @plgpu.inline_mgpu(arg_types=(*kinds, *[ptx.INPUT] * len(gates)))
        def finish(_: Any, means: Any, logs: Any, split: Any, first: Any, *refs: ir.Value) -> None:
            smem, split = ptx.shared_address(refs[0]), ptx.integer(split)
            outputs = self._outputs(split, ptx.integer(first))
            addresses = (
                [ptx.advance(ptx.pointer(g), at, size) for *_, at in outputs] for g in refs[2:]
            )
            loaded = [[ptx.load_global(at, size)[0] for at in own] for own in addresses]
            self._send(smem, split, means, logs)
            inbox.wait_until_full(smem)
            for i, (is_wanted, row, head, at) in enumerate(outputs):
                mean = self._weigh(smem, row, head)
                for words in loaded:
                    mean *= sigmoid(ptx.floating(widen(words[i], gates[0].dtype.name)))
                to, bits = ptx.advance(ptx.pointer(refs[1]), at, 2), PairMath(dtype).splat(mean)
                ptx.effect("@$0 st.global.b16 [$1], $2;", is_wanted, to, bits)

        dtype, size = out_gmem.dtype, gates[0].dtype.itemsize if gates else 0
        first_head = share.row * out_gmem.shape[1] + share.kv_head * self.group
        finish(*sums, jnp.int32(share.split), jnp.int32(first_head), inbox_smem, out_gmem, *gates)

    def _outputs(self, split: Any, first_head: Any) -> list[tuple[Any, Any, Any, Any]]:
        """For each of a thread's: whether it exists, its row and head, and its index in the result.

        The two rows of a feature hold the same bits, so both may be stored.
        """
        count, outputs = self._owned * self.group, []
        for first in range(0, count, ptx.WARPGROUP):
            index = (ptx.thread() + first).min(count - 1)
            head, row = index // self._owned, index % self._owned
            among_all = split * self._owned + row
            feature = (among_all // SLAB * SLAB).min(self.head_dim - SLAB) + among_all % SLAB
            at = (first_head + head) * self.head_dim + feature
            outputs.append((ptx.thread() + first < count, row, head, at))
        return outputs

    def _send(self, smem: Any, split: Any, means: Any, log_masses: Any) -> None:
        thread = ptx.thread()

        def send(pair: ir.Value, owner: Any, entry: Any, eight: int) -> None:
            at = self._address(smem, split, entry, thread % _QUAD * 2 + 8 * eight)
            inbox.send(smem, owner, at, [vector.extract(pair, [], [i]) for i in range(2)])

        inbox.wait_until_all_are_open()
        registers = means.registers.reshape(-1, padded(self.group) // 8, 2)
        for slab, eight, hi in np.ndindex(registers.shape):
            row = thread // 32 * 16 + thread % 32 // _QUAD + (SLAB * slab + 8 * hi)
            send(registers[slab, eight, hi], row // self._owned, row % self._owned + 1, eight)
        with ptx.when(thread < _QUAD * self.splits):
            for eight, pair in enumerate(log_masses.registers.flat):
                send(pair, thread // _QUAD, 0, eight)

    def _weigh(self, smem: Any, row: Any, head: Any) -> Any:
        logs, means = (
            [ptx.load_shared(self._address(smem, i, entry, head)) for i in range(self.splits)]
            for entry in (0, row + 1)
        )
        peak = functools.reduce(lambda a, b: a.max(b), logs)
        masses = [(log - peak).exp2(approx=True) for log in logs]
        inverse = ptx.pure("rcp.approx.f32 $0, $1;", add_up(masses), out="f32")
        terms = [mass * mean for mass, mean in zip(masses, means, strict=True)]
        return add_up(terms) * ptx.floating(inverse)

    def _address(self, smem: Any, source: Any, entry: Any, head: Any) -> Any:
        index = (source * (1 + self._owned) + entry) * padded(self.group) + head
        return smem + inbox.HEADER_BYTES + index * 4
