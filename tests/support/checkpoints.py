"""Small checkpoints in each stored format, written field by field with none of jquant's code."""

import json
import pathlib

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from tests.support.weights import Weight, bit_stream

DATA = pathlib.Path(__file__).parents[1] / "data" / "formats"  # Written by the tools themselves.
LAYER = "model.layers.0.mlp.up_proj"
NAME = f"{LAYER}.weight"
NORM = {"model.norm.weight": np.arange(8, dtype=np.float16)}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": False, "sym": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}
MARLIN = {"quant_method": "gptq", "bits": 4, "group_size": 128, "is_marlin_format": True}


def weight(n=64, k=128, bits=4, group_size=32, *, seed=0, symmetric=False, shuffled=False):
    """A weight that every format can hold, if its shape suits: no zero point is 0."""
    rng = np.random.default_rng(seed)
    g_idx = np.arange(k) // (group_size or k)
    shape = n, g_idx[-1] + 1
    return Weight(
        rng.integers(0, 2**bits, (n, k), np.uint8),
        rng.uniform(0.01, 0.02, shape).astype(np.float16),
        np.full(shape, 2 ** (bits - 1)) if symmetric else rng.integers(1, 2**bits, shape),
        rng.permutation(g_idx) if shuffled else g_idx,
        bits,
        group_size,
    )


def assert_exact(loaded, w):
    np.testing.assert_array_equal(loaded.dequantize(jnp.float32), w.exact().astype(np.float32))


def named(path, parts):
    return {f"{path}.{part}": array for part, array in parts.items()}


def gptq_tensors(w, path=LAYER, version=1):
    if version == 2:
        qzeros = bit_stream(w.zeros.T, w.bits)
    elif w.bits == 3:
        qzeros = bit_stream((w.zeros.T - 1) % 8, 3)
    else:
        ones = sum(1 << shift for shift in range(0, 32, w.bits))
        qzeros = (bit_stream(w.zeros.T, w.bits).astype(np.int64) - ones).astype(np.int32)
    parts = {"qweight": bit_stream(w.codes, w.bits).T, "qzeros": qzeros, "scales": w.scales.T}
    return named(path, parts | {"g_idx": w.g_idx.astype(np.int32)})


def awq_tensors(w, path=LAYER):
    outputs = [8 * c + o for c in range(len(w.codes) // 8) for o in (0, 2, 4, 6, 1, 3, 5, 7)]
    qweight, qzeros = (bit_stream(fields[outputs].T, 4) for fields in (w.codes, w.zeros))
    return named(path, {"qweight": qweight, "qzeros": qzeros, "scales": w.scales.T})


def marlin_tensors(w, path=LAYER):
    n, k = w.codes.shape
    r, c, p = np.ogrid[: k // 16, : 2 * n, :8]
    t = c % 128 // 4
    inputs = 16 * r + 2 * (t % 4) + np.array([0, 8, 0, 8, 1, 9, 1, 9])[p]
    outputs = 64 * (c // 128) + 16 * (c % 4) + t // 4 + np.array([0, 0, 8, 8, 0, 0, 8, 8])[p]
    at = np.arange(n)
    if w.scales.shape[1] > 1:
        order = 64 * (at // 64) + at % 64 // 8 + 8 * (at % 8)
    else:
        order = 32 * (at // 32) + 2 * (at % 32 // 8) + 8 * (at % 8 // 2) + at % 2
    words = bit_stream(w.codes[outputs, inputs].reshape(k // 16, -1), 4)
    return named(path, {"B": words, "s": w.scales[order].T})


def ct_tensors(w, path=LAYER):
    parts = {
        "weight_packed": bit_stream(w.codes, w.bits),
        "weight_scale": w.scales,
        "weight_shape": np.array(w.codes.shape, np.int64),
    }
    if (w.zeros != 2 ** (w.bits - 1)).any():
        parts["weight_zero_point"] = bit_stream(w.zeros.T, w.bits).T
    if (np.diff(w.g_idx) < 0).any():
        parts["weight_g_idx"] = w.g_idx.astype(np.int32)
    return named(path, parts)


def ct_group(*targets, bits=4, group_size=32, symmetric=False, **more):
    strategy = "group" if group_size else "channel"
    weights = {"num_bits": bits, "type": "int", "strategy": strategy, "group_size": group_size}
    return {
        "targets": list(targets or ["Linear"]),
        "weights": weights | {"symmetric": symmetric} | more,
    }


def ct_settings(*groups, **more):
    groups = {f"group_{i}": group for i, group in enumerate(groups or [ct_group()])}
    settings = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    return settings | {"config_groups": groups} | more


def write_tensors(path, tensors, metadata=None):
    arrays = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    safetensors.numpy.save_file(arrays, path, metadata)


def write(folder, tensors, settings=None, *, file="model.safetensors", config=None):
    """Writes a checkpoint whose settings are in config.json, and returns its folder."""
    folder.mkdir(parents=True, exist_ok=True)
    write_tensors(folder / file, tensors)
    config = (config or {}) | ({"quantization_config": settings} if settings else {})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_gptq(folder, w=None, **settings):
    return write(folder, gptq_tensors(w or weight()) | NORM, GPTQ | settings)


def write_sharded(folder, tensors, settings):
    """Deals the tensors out to two shards, so that every module is split between them."""
    shards = [f"model-0000{i}-of-00002.safetensors" for i in (1, 2)]
    weight_map = {name: shards[i % 2] for i, name in enumerate(tensors)}
    for shard in shards:
        part = {name: array for name, array in tensors.items() if weight_map[name] == shard}
        write(folder, part, settings, file=shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def put(folder, files):
    """Writes files from their bytes, or from a value to be stored as JSON."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        (folder / name).write_bytes(data)
    return folder


def snapshot(folder):
    """The bytes of every file below `folder`."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def read_tensors(folder):
    """Every tensor of the checkpoint in `folder`, as stored."""
    paths = [path for path in folder.glob("*.safetensors") if path.stem != "expected"]
    return {  # safetensors.numpy reads no FP8.
        name: np.frombuffer(t["data"], _dtype(t["dtype"])).reshape(t["shape"])
        for path in paths
        for name, t in safetensors.deserialize(path.read_bytes())
    }


def _dtype(code):
    if name := {"BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "BOOL": "bool"}.get(code):
        return jnp.dtype(name)
    return np.dtype(f"{code[0].lower()}{int(code[1:]) // 8}")


def read_settings(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def assert_same_tensors(got, want):
    assert sorted(got) == sorted(want)
    for name, array in want.items():
        assert (got[name].dtype, got[name].shape) == (array.dtype, array.shape), name
        assert got[name].tobytes() == array.tobytes(), name
