"""One of two hosts, with two CPU devices: ``python -m tests.sharding.host PORT RANK FOLDER``."""

import pathlib
import sys

import jax
import numpy as np
from jax.experimental import multihost_utils

import jquant
from tests.support import tiny

IDS = tiny.token_ids(2, 5)


def main(port, rank, folder):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_disable_most_optimizations", True)  # It compiles sooner.
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    mesh = jax.make_mesh((4,), ("model",), (jax.sharding.AxisType.Auto,))
    # One host alone writes the repack cache: loading must not wait for the other to.
    model = jquant.LanguageModel.from_pretrained(folder / "model", mesh=mesh, cache=rank == 0)
    tiles = model.decoder.blocks[0].gate_up_proj[1].weight.packed.tiles
    np.savez(
        folder / f"{rank}.npz",
        held=sum(shard.data.size for shard in tiles.addressable_shards) / tiles.size,
        logits=multihost_utils.process_allgather(model(IDS), tiled=True),
        tokens=model.generate(IDS[0].tolist(), max_new_tokens=1),
    )


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), pathlib.Path(sys.argv[3]))
