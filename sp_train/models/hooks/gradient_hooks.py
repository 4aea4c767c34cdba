"""A hook on a parameter is handed this rank's share of the gradient, so it is exact only if it is linear."""

from dataclasses import dataclass

import torch
from torch import nn

from sp_train.compat.torch import gradient_hooks
from sp_train.models.sharding import Sharding, logger

ENGINES = ("accelerate.", "deepspeed.", "sp_train.", "torch.distributed.")  # their hooks expect a share


def warn_of_gradient_hooks(sharding: Sharding) -> None:
    """Looks at the start of each forward, since a hook may come at any time."""
    if sharding.group.size > 1 and sharding.group.rank == 0:
        sharding.parts.layers[0].register_forward_pre_hook(_Warning(sharding))


@dataclass(eq=False)
class _Warning:
    sharding: Sharding
    given: bool = False

    @torch.compiler.disable
    def __call__(self, layer: nn.Module, args: tuple) -> None:
        if self.given or not torch.is_grad_enabled():
            return
        for name, parameter in self.sharding.parts.model.named_parameters():
            hooks = (getattr(hook, "func", hook) for hook in gradient_hooks(parameter))
            if any(not str(getattr(hook, "__module__", "")).startswith(ENGINES) for hook in hooks):
                self.given = True
                logger.warning(
                    f"{name} has a gradient hook, and each rank hands it only its own tokens' share of the gradient. "
                    "A linear hook, such as a scale or a mask, is exact. Apply any other, such as clipping, after "
                    "the gradients are averaged."
                )
                return
