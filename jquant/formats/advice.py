"""What to tell a user who has saved a checkpoint that a popular tool will not load."""

from jquant.formats.base import Format
from jquant.formats.compressed_tensors import CompressedTensors
from jquant.formats.gptq import Gptq
from jquant.formats.marlin import Marlin


def advice(format: Format | None, has_stacks: bool = False) -> str | None:
    """One message for a checkpoint that jquant saved as `format`; None if all is well."""
    if isinstance(format, CompressedTensors) and has_stacks:
        return (
            "transformers does not read fused stacks of experts in compressed-tensors. For "
            "gpt-oss, use `--format mxfp4`."
        )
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
