"""The gated activations of `gating.py` in registers, with approximate exp and 1 / x. Below Pallas.

Both err by about 2**-22, far less than the result's rounding, in a fraction of the instructions.
"""

from typing import Any

import jax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import vector

from pallas_kernels import target
from pallas_kernels.gemm.gating import Activation, gate_and_logit, gated_unit, up_factor
from pallas_kernels.mosaic import ptx
from pallas_kernels.mosaic.floats import sigmoid
from pallas_kernels.mosaic.operands import float_pair, fragments


def of_scalars(activation: Activation, gate: Any, up: Any) -> Any:
    minimum, maximum = mgpu.FragmentedArray.min, mgpu.FragmentedArray.max
    gate, logit = gate_and_logit(activation, gate, minimum)
    return gate * (sigmoid(logit) * up_factor(activation, up, minimum, maximum))


def of_pairs(activation: Activation, gate: ir.Value, up: ir.Value) -> list[Any]:
    """The two scalars for a register of each accumulator."""
    halves = ([ptx.floating(vector.extract(x, [], [i])) for x in (gate, up)] for i in (0, 1))
    return [of_scalars(activation, *half) for half in halves]


def of_sums(activation: Activation, gate: jax.Array, up: jax.Array) -> jax.Array:
    """For two float32 accumulators. The interpreter uses jnp."""
    if target.interpreting():
        return gated_unit(activation, gate, up)
    result = plgpu.ShapeDtypeStruct(gate.shape, gate.dtype, plgpu.Layout.WGMMA)

    @plgpu.inline_mgpu(arg_types=(result.layout,) * 2, return_type=result)
    def apply(_: Any, gate: Any, up: Any) -> Any:
        def register(j: int, hi: int) -> ir.Value:
            pairs = [x.registers.flat[2 * j + hi] for x in (gate, up)]
            return float_pair(of_pairs(activation, *pairs))

        return fragments(result, register)

    return apply(gate, up)
