"""Seconds from a process's start to its first 400 tokens, with an 8B GPTQ checkpoint on a GPU.

    python -m benchmarks.start

One process starts with an empty compilation cache, and a second with what the first left there.
The checkpoint is generated, and is in the operating system's page cache.
"""

import json
import os
import pathlib
import subprocess
import sys
import tempfile
import time

from benchmarks import load
from benchmarks.decode_models import Shape

USER = """
import sys, jax, jquant
model = jax.block_until_ready(jquant.LanguageModel.from_pretrained(sys.argv[1]))
print("loaded", flush=True)
ids = model.generate(list(range(500)), max_new_tokens=400, top_p=0.9, stop=[])
print(len(ids), "tokens on", jax.devices()[0].device_kind, "with jax", jax.__version__, flush=True)
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as root:
        folder = pathlib.Path(root, "model")
        load.generate(folder, load.SHAPES["8b"])
        (folder / "config.json").write_text(json.dumps(Shape().config | {"dtype": "float16"}))
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{root}/compiled"}
        for name in "first", "second":
            start, command = time.perf_counter(), [sys.executable, "-c", USER, folder]
            with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as user:
                for line in user.stdout or ():
                    print(
                        f"{name} process, {time.perf_counter() - start:.1f} s:",
                        line.decode(),
                        end="",
                    )
            if user.returncode:
                sys.exit(user.returncode)


if __name__ == "__main__":
    main()
