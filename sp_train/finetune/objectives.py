"""What a run minimises. An objective is a mean, over labelled tokens or over pairs, and says how many a batch has.

The trainer weighs each micro-batch by its share of the step's count, so the step's mean does not depend on the layout.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from sp_train.api import token_logprobs
from sp_train.batch.unpadded import IGNORED, unpad

Batch = dict[str, Any]


class Objective(Protocol):
    def count(self, batch: Batch) -> int:
        """How many terms the batch adds to the mean."""

    def __call__(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        """The batch's mean "loss", and any other means to log. They are finite also where the count is 0."""


@dataclass(frozen=True)
class Supervised:
    """The model's own loss, with whatever it adds to the cross-entropy, such as a router's term."""

    METRICS = ("loss",)
    label_smoothing: float = 0.0

    def count(self, batch: Batch) -> int:
        return int((_targets(batch) != IGNORED).sum())

    def __call__(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        smoothing = {"label_smoothing": self.label_smoothing} if self.label_smoothing else {}
        return {"loss": model(**batch, **smoothing).loss}


@dataclass(frozen=True)
class DirectPreference:
    """DPO's sigmoid loss, on batches of 2B rows of which the first B are the chosen ones. The figures have TRL's names.

    `reference` is the model that the run started from. With None, that is the peft model with its adapter off.
    """

    METRICS = ("loss", "rewards/chosen", "rewards/rejected", "rewards/margins", "rewards/accuracies")
    beta: float
    reference: nn.Module | None

    def count(self, batch: Batch) -> int:
        return int(_whole_pairs(batch).sum())

    def __call__(self, model: Any, batch: Batch) -> dict[str, Tensor]:
        with torch.no_grad():  # first, so that it does not run beside the policy's activations
            if self.reference is not None:
                reference = token_logprobs(self.reference, batch)
            else:
                with model.disable_adapter():
                    reference = token_logprobs(model, batch)
        chosen, rejected = (self.beta * (token_logprobs(model, batch) - reference).sum(1)).chunk(2)
        loss = -nn.functional.logsigmoid(chosen - rejected)
        figures = (loss, chosen, rejected, chosen - rejected, (chosen > rejected).float())
        per_pair = dict(zip(self.METRICS, figures, strict=True))
        whole = _whole_pairs(batch).to(chosen.device)
        return {name: (values * whole).sum() / whole.sum().clamp(min=1) for name, values in per_pair.items()}


def switch_off_dropout(model: nn.Module) -> None:
    """As TRL does, or noise would count as a change from the reference. An adapter's own was asked for, and stays."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Dropout) and "lora_dropout" not in name:
            module.p = 0.0


def _targets(batch: Batch) -> Tensor:
    return unpad(batch).targets(batch)


def _whole_pairs(batch: Batch) -> Tensor:
    """`[B]`, false for a dummy sample and for a pair that was skipped as bad."""
    return (batch["labels"][:, 1:] != IGNORED).any(1).view(2, -1).all(0)
