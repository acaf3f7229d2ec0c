"""What to tell a user who has saved a checkpoint that a popular tool will not load."""

import re
from collections.abc import Sequence

from jquant.formats.base import Format
from jquant.formats.compressed_tensors import CompressedTensors
from jquant.formats.compressed_tensors_schemes import Scheme
from jquant.formats.fused import Fused
from jquant.formats.gptq import Gptq
from jquant.formats.marlin import Marlin
from jquant.formats.module import Module


def advice(format: Format | None, modules: Sequence[Module]) -> str | None:
    """One message for `modules` that jquant saved as `format`; None if all is well."""
    if isinstance(format, CompressedTensors):
        return _on_experts(format, modules)
    if isinstance(format, Marlin):
        return (
            "Only AutoGPTQ and jquant read the marlin format. For vLLM, transformers or GPTQModel, "
            "use `--format gptq`, which they repack for the Marlin kernel themselves."
        )
    if not isinstance(format, Gptq):
        return None
    rule, lines = format.rules.default, []
    if rule.desc_act:
        lines.append("vLLM refuses act-order (desc_act) in every format.")
    elif not rule.sym or rule.bits not in (4, 8):
        lines.append(
            "vLLM reads GPTQ only if it is symmetric, with 4 or 8 bits. For vLLM, use `jquant "
            f"convert` with `--format compressed-tensors`{' or `--format awq`' * (rule.bits == 4)}."
        )
    if not rule.sym and format.name == "gptq" and not format.by_gptqmodel:
        lines.append("For GPTQModel's own loader, use `--format gptq_v2`.")
    return " ".join(lines) or None


def _on_experts(format: CompressedTensors, modules: Sequence[Module]) -> str | None:
    """transformers dequantizes experts with code of its own, which covers fewer schemes."""
    if any(isinstance(module, Fused) for module in modules):
        return (
            "transformers does not read fused stacks of experts in compressed-tensors. For "
            "gpt-oss, use `--format mxfp4`."
        )
    schemes = {format.scheme_of(m.path) for m in modules if re.search(r"experts\.\d", m.path)}
    if len(schemes) > 1 or not all(map(_transformers_reads_experts, schemes)):
        return (
            "transformers refuses or misreads these experts. It needs one scheme for all: "
            "symmetric integers with no act-order, MXFP4, or FP8 with no groups or blocks."
        )
    return None


def _transformers_reads_experts(scheme: Scheme) -> bool:
    if scheme.encoding == "fp8":
        return scheme.group_size is None
    return scheme.encoding != "nvfp4" and scheme.symmetric and not scheme.act_order
