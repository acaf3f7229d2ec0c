"""Shared memory to which the blocks of a cluster send float32 values, once. Below Pallas.

An inbox starts with an mbarrier that counts the bytes. It is named by its address, which is the
same in every block. A block must not end before its own is full.
"""

from collections.abc import Sequence
from typing import Any

from pallas_kernels.mosaic import ptx

HEADER_BYTES = 16


def open_to_cluster(inbox: Any, expected_bytes: Any) -> None:
    """Every thread calls this, as early as it can. Only racecheck needs the warp's barrier."""
    ptx.effect(
        """@$2 mbarrier.init.shared::cta.b64 [$0], 1; bar.warp.sync -1;
        @$2 mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;
        fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed.aligned;""",
        inbox,
        expected_bytes,
        ptx.thread() == 0,
    )


def wait_until_all_are_open() -> None:
    """Every warp that sends calls this first."""
    ptx.effect("barrier.cluster.wait.aligned;")


def send(inbox: Any, rank: Any, address: Any, values: Sequence[Any]) -> None:
    """One, two or four values. `plgpu.async_store_smem` would put a GPU-wide fence before them."""
    registers = ", ".join(f"${3 + i}" for i in range(len(values)))
    kind, source = (f"v{len(values)}.f32", f"{{{registers}}}") if values[1:] else ("f32", registers)
    ptx.effect(
        f"""{{ .reg .b32 to, barrier;
        mapa.shared::cluster.u32 to, $2, $1; mapa.shared::cluster.u32 barrier, $0, $1;
        st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.{kind}
            [to], {source}, [barrier]; }}""",
        inbox,
        rank,
        address,
        *values,
    )


def wait_until_full(inbox: Any) -> None:
    """Other blocks wrote the values, so the wait acquires at the cluster's scope."""
    ptx.effect(
        """{ .reg .pred full;
        AGAIN: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 full, [$0], 0;
        @!full bra AGAIN; }""",
        inbox,
    )
