"""generation_config.json: which of its keys are applied, and a warning for those that are not."""

import reprlib
import warnings
from collections.abc import Mapping
from typing import Any

from jquant.formats import settings as read
from jquant.formats.base import CheckpointWarning

# Each sampling setting, with the value that turns it off.
SETTINGS = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
PENALTIES = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}

# The keys that change the text in transformers or vLLM but not here, each with its neutral value.
# The remaining keys are harmless: lengths that every call overrides, the ids of BOS and padding,
# and choices of cache, compilation, speculative decoding and extra outputs.
_NOT_APPLIED = {
    "encoder_repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "typical_p": 1,
    "top_h": None,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "max_time": None,
    "stop_strings": None,
    "exponential_decay_length_penalty": None,
    "bad_words_ids": None,
    "force_words_ids": None,
    "constraints": None,
    "sequence_bias": None,
    "suppress_tokens": None,
    "begin_suppress_tokens": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "forced_decoder_ids": None,
    "num_beams": 1,
    "num_beam_groups": 1,
    "diversity_penalty": 0,
    "length_penalty": 1,
    "early_stopping": False,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "dola_layers": None,
    "guidance_scale": 1,
    "assistant_ensemble_weight": None,
    "token_healing": False,
    "remove_invalid_values": False,
    "watermarking_config": None,
}


def warn_of_unapplied(name: str, stored: Mapping[str, Any]) -> None:
    """Gives one warning for all the keys of the file `name` that would change the text."""
    found = [
        f"{key}={reprlib.repr(stored[key])}"
        for key, neutral in _NOT_APPLIED.items()
        if stored.get(key) not in (None, [], {}, neutral)
    ]
    if found:
        message = f"jquant does not apply these settings of {name}: {', '.join(found)}."
        warnings.warn(message, CheckpointWarning, stacklevel=2)


def sampling_settings(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """All of `SETTINGS` and `PENALTIES`: the caller's where they are `given`, and else the file's.

    As in transformers, a model is greedy unless its file says do_sample, and penalties apply either
    way. A caller who gives any of `SETTINGS` gets sampling too.
    """

    def choose(defaults: Mapping[str, float]) -> dict[str, Any]:
        return {
            key: given[key] if key in given else _stored_setting(stored, key, off)
            for key, off in defaults.items()
        }

    samples = given.keys() & SETTINGS.keys() or read.flag(stored, "do_sample")
    return (choose(SETTINGS) if samples else SETTINGS | {"temperature": 0.0}) | choose(PENALTIES)


def _stored_setting(stored: Mapping[str, Any], key: str, off: float) -> float:
    if (value := stored.get(key)) is None:
        return off
    if key == "top_k":
        count = read.integer(stored, key) or 0
        return 0 if count == -1 else count  # -1 is vLLM's way to turn it off.
    if type(value) not in (int, float):
        raise read.malformed(key, "a number", value)
    return value
