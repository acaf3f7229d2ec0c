"""The model ``jquant`` for lm-evaluation-harness. Importing this module registers it.

python -m jquant.tasks.harness run --model jquant --model_args pretrained=MODEL --tasks ...
"""

import hashlib
from collections.abc import Sequence
from typing import Any

from lm_eval.__main__ import cli_evaluate
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from jquant.generation.limits import Limits
from jquant.generation.scoring import Pair, score_ids
from jquant.language_model import LanguageModel
from jquant.models.inputs import check_size


@register_model("jquant")
class HarnessModel(TemplateLM):
    """A `LanguageModel` as the harness wants it.

    Args:
        pretrained: A model, or the source for `LanguageModel.from_pretrained`.
        max_length: Longer inputs lose their beginning; by default, the context limit.
        max_batch, cache_tokens: As for `LanguageModel.generate`.
        seed: For tasks that sample.
        batch_size, max_batch_size, device: The harness always passes these. They have no effect.
        **loading: For `LanguageModel.from_pretrained`.
    """

    def __init__(
        self,
        pretrained: str | LanguageModel,
        *,
        max_length: int | None = None,
        max_batch: int | None = None,
        cache_tokens: int | None = None,
        seed: int = 0,
        batch_size: Any = None,
        max_batch_size: Any = None,
        device: Any = None,
        **loading: Any,
    ) -> None:
        super().__init__()
        self._limits, self._seed = Limits(max_batch, cache_tokens), seed
        if not isinstance(pretrained, LanguageModel):
            pretrained = LanguageModel.from_pretrained(pretrained, **loading)
        elif loading:
            raise TypeError(f"{next(iter(loading))} has no effect on a model that is loaded.")
        self.model, limit = pretrained, pretrained.config.context_limit
        self.max_length = limit if max_length is None else check_size("max_length", max_length)
        if self.max_length > limit:
            raise ValueError(f"max_length is {max_length}, but the context limit is {limit}.")

    @property
    def eot_token_id(self) -> int:
        if (token := self.model.tokenizer.eos_id) is None:
            raise ValueError("This task needs an eos_token, but the tokenizer has none.")
        return token

    @property
    def prefix_token_id(self) -> int:
        """What a text with no context follows."""
        tokenizer = self.model.tokenizer
        bos = tokenizer.special_ids.get(tokenizer.special_tokens.get("bos_token", ""))
        return self.eot_token_id if bos is None else bos

    @property
    def tokenizer_name(self) -> str:
        """The harness caches requests under this name, once they have been through the template."""
        tokenizer = self.model.tokenizer
        facts = repr((tokenizer.chat_templates, tokenizer.special_tokens))
        return hashlib.sha256(facts.encode()).hexdigest()[:16]

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        return self.model.tokenizer.encode(
            string, add_special_tokens=add_special_tokens is not False
        )

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        """The harness records it with the results."""
        if isinstance(chat_template, str):
            raise ValueError("Only the default chat template is supported: leave its name out.")
        return self.model.tokenizer.chat_templates.get("default") if chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        return self.model.tokenizer.apply_chat_template(
            chat_history, continue_final_message=not add_generation_prompt
        )

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        pairs: list[Pair] = []
        for _, context, continuation in requests:
            if (room := self.max_length + 1 - len(continuation)) < 1:  # The last is not read.
                raise ValueError(
                    f"A continuation has {len(continuation)} tokens, but max_length is "
                    f"{self.max_length}."
                )
            pairs.append((context[-room:] or [self.prefix_token_id], continuation))
        scores = score_ids(self.model.decoder, pairs, self._limits.given_rows(1), not disable_tqdm)
        results = [(float(s.logprobs.sum(dtype=float)), bool(s.is_greedy.all())) for s in scores]
        for (key, _, _), result in zip(requests, results, strict=True):
            if key is not None:
                self.cache_hook.add_partial("loglikelihood", key, result)
        return results

    def loglikelihood_rolling(
        self, requests: Sequence[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        owners, windows = [], []
        for i, request in enumerate(requests):
            ids = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1):
                owners.append(i)
                context, continuation = make_disjoint_window(window)
                windows.append((None, context, continuation))
        totals = [0.0] * len(requests)
        for i, result in zip(
            owners, self._loglikelihood_tokens(windows, disable_tqdm), strict=True
        ):
            totals[i] += result[0]
        return totals

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[str]:
        prompts, rows = [], []
        for context, options in (request.args for request in requests):
            row = dict(normalize_gen_kwargs(options))
            count, until = row.pop("max_gen_toks"), row.pop("until")
            if count >= self.max_length:
                raise ValueError(f"max_gen_toks is {count}, but max_length is {self.max_length}.")
            usual = self.model.assets.generation_config.get("temperature") or 1.0
            row["temperature"] = row.get("temperature", usual) if row.pop("do_sample") else 0.0
            ids = self.tok_encode(context) or [self.prefix_token_id]
            prompts.append(ids[count - self.max_length :])
            rows.append(row | {"max_new_tokens": count, "stop": [s for s in until if s] or None})
        settings = {"seed": self._seed, "progress": not disable_tqdm, **vars(self._limits)}
        settings |= {name: [row.get(name) for row in rows] for name in set().union(*rows)}
        found = self.model.complete(prompts, **settings) if prompts else []
        return [completion.text for [completion] in found]


if __name__ == "__main__":
    cli_evaluate()
