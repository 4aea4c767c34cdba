"""The comparison on the job's real ranks."""

import torch
import torch.distributed as dist
from torch import nn

from sp_train.compat.copies import switch_strategy
from sp_train.verify.cases import Case
from sp_train.verify.step import StepResult, take_step


def sharded_step(model: nn.Module, attention: str, case: Case) -> StepResult:
    """With the gradients averaged over the world, as an engine would."""
    switch_strategy(model, attention)
    step = take_step(model, case.batch, case.checkpointed)
    flat = torch.cat([gradient.flatten() for gradient in step.gradients.values()])
    dist.all_reduce(flat)
    parts = flat.div_(dist.get_world_size()).split([gradient.numel() for gradient in step.gradients.values()])
    return StepResult(
        step.loss, {name: part.view_as(g) for (name, g), part in zip(step.gradients.items(), parts, strict=True)}
    )
