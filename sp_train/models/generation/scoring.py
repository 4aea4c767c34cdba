"""Scores given answers in the prefill of `generate`, so that what they share with the prompts is run only once."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import StoppingCriteria, StoppingCriteriaList

from sp_train.batch.unpadded import IGNORED
from sp_train.models.loss.language_model import PER_TOKEN_FN
from sp_train.models.sharding import Inputs

SCORING = "sp_train_scoring"  # the keyword by which `generate` is handed a `Scoring`


@dataclass
class Scoring(StoppingCriteria):
    """The first `prompts` rows of a batch generate. The others are scored, and stop at once."""

    prompts: int
    targets: Tensor  # [batch, tokens], on the host: what each token predicts, or IGNORED
    logprobs: Tensor | None = None  # the result, in the same shape

    @property
    def first_columns(self) -> Tensor:
        """For each scored row, its first column that predicts a label, or else its last."""
        predicts = self.targets[self.prompts :] != IGNORED
        predicts[:, -1] = True
        return predicts.int().argmax(1)

    def add(self, forward: Callable[..., Any], inputs: Inputs, among: Tensor) -> None:
        """Runs a forward that scores the tokens which `among`, `[batch, tokens]`, marks."""
        targets = self.targets.masked_fill(~among, IGNORED).to(inputs["input_ids"].device)
        logprobs = forward(**inputs, shift_labels=targets, **{PER_TOKEN_FN: _logprobs}).logits
        self.logprobs = logprobs if self.logprobs is None else self.logprobs + logprobs

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Any:
        return torch.arange(len(input_ids), device=input_ids.device) >= self.prompts


def generate_and_score(
    model: nn.Module, batch: Mapping[str, Any], prompts: int, **options: Any
) -> tuple[Tensor, Tensor]:
    """Generates from the first `prompts` rows of a left-padded batch, and scores the `labels` of the other rows.

    Returns the new tokens, `[prompts, new tokens]`, and what `token_logprobs` would give for the other rows.
    """
    inputs = dict(batch)
    scoring = Scoring(prompts, nn.functional.pad(inputs.pop("labels").cpu()[:, 1:], (0, 1), value=IGNORED))
    generate: Any = model.generate
    sequences = generate(**inputs, **options, stopping_criteria=StoppingCriteriaList([scoring]), **{SCORING: scoring})
    assert scoring.logprobs is not None
    return sequences[:prompts, inputs["input_ids"].shape[1] :], scoring.logprobs[prompts:, :-1]


def _logprobs(logits: Tensor, targets: Tensor) -> Tensor:
    return -nn.functional.cross_entropy(logits, targets, reduction="none")
