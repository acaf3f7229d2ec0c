"""Ministral: Mistral under another name. Its `layer_types` say which layers slide."""

from jquant.models.architectures import mistral

CLASS = "MinistralForCausalLM"
DEFAULTS = mistral.DEFAULTS
spec = mistral.spec
