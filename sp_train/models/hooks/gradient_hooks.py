"""A hook on a parameter is handed this rank's share of the gradient, so it is exact only if it is linear."""

import torch

from sp_train.compat.origins import ENGINES, packages_of
from sp_train.compat.torch import gradient_hooks
from sp_train.models.sharding import Sharding


def warn_of_gradient_hooks(sharding: Sharding) -> None:
    """Looks at the start of each forward, since a hook may come at any time."""
    if sharding.group.size == 1 or sharding.group.rank or not torch.is_grad_enabled():
        return
    for name, parameter in sharding.parts.model.named_parameters():
        if any(not packages_of(hook) <= ENGINES for hook in gradient_hooks(parameter)):
            return sharding.warn_once(
                "gradient hook",
                f"{name} has a gradient hook, and each rank hands it only its own tokens' share of the gradient. A "
                "linear hook, such as a scale or a mask, is exact. Apply any other, such as clipping, after the "
                "gradients are averaged.",
            )
