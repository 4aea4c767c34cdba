"""The figures of a run: means of the objective, speed, and steps that the optimizer skipped."""

import logging
import math
from collections import Counter
from dataclasses import dataclass, field

import torch.distributed as dist
from torch import Tensor

from sp_train.batch.unpadded import unpad
from sp_train.errors import SequenceParallelError
from sp_train.finetune.objectives import Batch
from sp_train.planning.flops import model_flops
from sp_train.planning.shape import ModelShape

logger = logging.getLogger(__name__)

MOST_SKIPPED_IN_A_ROW = 5
_ADVICE = "Lower --learning-rate, or look at the data of these steps. No model was saved, and the checkpoints stay."


class DivergedError(SequenceParallelError):
    """Raised on every rank of the job."""


@dataclass(frozen=True)
class FlopCounter:
    """Model FLOPs: those of forward and backward, with no recomputation."""

    shape: ModelShape
    media_token_ids: list[int]
    trains_weights: bool
    trains_tower: bool

    def of_sample(self, tokens: int) -> float:
        return model_flops(self.shape, [tokens], 0, self.trains_weights)

    def of_batch(self, batch: Batch) -> float:
        lengths = unpad(batch).cu_seqlens.diff().tolist()
        media_tokens = sum(int((batch["input_ids"] == token).sum()) for token in self.media_token_ids)
        return model_flops(self.shape, lengths, media_tokens, self.trains_weights, self.trains_tower)


@dataclass
class Sums:
    """One group's sums of an objective's figures. They stay on the device until they are read."""

    values: dict[str, Tensor] = field(default_factory=dict)
    count: int = 0

    def add(self, means: dict[str, Tensor], count: int) -> None:
        for name, mean in means.items():
            self.values[name] = self.values.get(name, 0) + mean.detach().float() * count
        self.count += count

    def read(self) -> tuple[dict[str, float], int]:
        return {name: value.item() for name, value in self.values.items()}, self.count


def means_over(groups: list[tuple[dict[str, float], int]]) -> dict[str, float]:
    """From what `Sums.read` gives on each group."""
    count = max(sum(count for _, count in groups), 1)
    return {name: sum(sums[name] for sums, _ in groups) / count for name in groups[0][0]}


@dataclass
class Interval:
    """The steps since some moment. The means leave out a step whose loss is not finite, unless there is no other."""

    sums: Counter[str] = field(default_factory=Counter)
    steps: int = 0
    finite_steps: int = 0
    flops: float = 0.0
    seconds: float = 0.0
    waited: float = 0.0

    def add(self, means: dict[str, float], flops: float, seconds: float, waited: float) -> None:
        if math.isfinite(means["loss"]):
            self.sums.update(means)
            self.finite_steps += 1
        self.steps += 1
        self.flops += flops
        self.seconds += seconds
        self.waited += waited

    def means(self) -> dict[str, float]:
        return {"loss": math.nan} | {name: value / self.finite_steps for name, value in self.sums.items()}

    def speed(self) -> dict[str, float]:
        tflops = self.flops / 1e12 / self.seconds / dist.get_world_size()
        return {"model_tflops_per_rank": tflops, "data_wait_share": min(self.waited / self.seconds, 1.0)}


@dataclass
class SkippedSteps:
    """DeepSpeed skips a step whose gradients are not finite. Under fp16, that is also how it finds its loss scale."""

    fp16: bool
    in_a_row: int = 0

    def note(self, step: int, loss: float, applied: bool) -> None:
        if applied and math.isnan(loss):
            raise DivergedError(f"Step {step} has a loss of NaN, and the optimizer applied it all the same. {_ADVICE}")
        if not applied and dist.get_rank() == 0:
            logger.warning("Step %d is skipped: its gradients are not finite. Its loss is %.4g.", step, loss)
        harmless = applied or (self.fp16 and math.isfinite(loss))
        self.in_a_row = 0 if harmless else self.in_a_row + 1
        if self.in_a_row == MOST_SKIPPED_IN_A_ROW:
            first = step - self.in_a_row + 1
            raise DivergedError(f"Steps {first} to {step} were all skipped: their gradients are not finite. {_ADVICE}")

    def check_run(self, skipped: int, steps: int) -> None:
        if skipped > steps / 2:
            raise DivergedError(f"{skipped} of {steps} steps were skipped: their gradients were not finite. {_ADVICE}")
