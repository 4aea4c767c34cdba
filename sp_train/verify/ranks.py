"""The comparison on the job's real ranks."""

import torch
import torch.distributed as dist
from torch import nn

from sp_train.integrations.transformers import ATTENTION_NAMES
from sp_train.verify.cases import Case
from sp_train.verify.step import Step, take_step


def sharded_step(model: nn.Module, attention: str, case: Case) -> Step:
    """With the gradients averaged over the world, as an engine would."""
    for module in model.modules():
        config = getattr(module, "config", None)
        if config is not None and getattr(config, "_attn_implementation", None) in ATTENTION_NAMES:
            config._attn_implementation_internal = attention  # the setter would pass it on to the towers
    step = take_step(model, case.batch, case.checkpointed)
    flat = torch.cat([gradient.flatten() for gradient in step.gradients.values()])
    dist.all_reduce(flat)
    parts = flat.div_(dist.get_world_size()).split([gradient.numel() for gradient in step.gradients.values()])
    return Step(
        step.loss, {name: part.view_as(g) for (name, g), part in zip(step.gradients.items(), parts, strict=True)}
    )
