import json
import warnings

import pytest

import jquant
from jquant.text.assets import Assets
from tests.support import tiny

# The defaults of GenerationConfig in transformers 5.27, which older config.json files spell out.
DEFAULTS = json.loads("""{
    "max_length": 20, "min_length": 0, "do_sample": false, "use_cache": true,
    "early_stopping": false, "num_beams": 1, "temperature": 1.0, "top_k": 50, "top_p": 1.0,
    "typical_p": 1.0, "repetition_penalty": 1.0, "length_penalty": 1.0, "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0, "bad_words_ids": null, "num_return_sequences": 1,
    "output_scores": false, "return_dict_in_generate": false, "forced_bos_token_id": null,
    "forced_eos_token_id": null, "remove_invalid_values": false,
    "exponential_decay_length_penalty": null, "suppress_tokens": null,
    "begin_suppress_tokens": null, "epsilon_cutoff": 0.0, "eta_cutoff": 0.0,
    "encoder_repetition_penalty": 1.0, "num_assistant_tokens": 20,
    "num_assistant_tokens_schedule": "constant", "assistant_confidence_threshold": 0.4,
    "assistant_lookbehind": 10, "target_lookbehind": 10, "num_beam_groups": 1,
    "diversity_penalty": 0.0
}""")


def test_neutral_and_unknown_keys_give_no_warning():
    stored = DEFAULTS | {"suppress_tokens": [], "something_new": 3}
    with warnings.catch_warnings(action="error"):
        assets = Assets({}, tiny.as_files({"generation_config.json": stored}))
        assert assets.generation_config == stored


def test_config_json_stands_in_and_token_0_is_not_neutral():
    with pytest.warns(jquant.CheckpointWarning, match=r"of config\.json: forced_eos_token_id=0\."):
        assert Assets(DEFAULTS | {"forced_eos_token_id": 0}, {}).stop_ids == set()
