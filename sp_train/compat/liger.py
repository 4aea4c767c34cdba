"""Liger's norms, rotary function and MLPs treat each token alone, and are kept. Its fused loss gives way to ours."""

from typing import Any

from torch import nn

from sp_train.compat.origins import packages_of
from sp_train.compat.patching import instance_patches


def without_fused_loss(model: nn.Module, inputs: dict[str, Any]) -> dict[str, Any]:
    """The arguments under which Liger's forward calls the output layer and `loss_function`, as the model's own does.

    Its fused loss calls neither, and knows nothing of shards or of packed documents.
    """
    patches = instance_patches(model)
    is_ligers = ["liger_kernel" in packages_of(forward) for forward in (*patches, type(model).forward)]
    others = {name: value for name, value in inputs.items() if name != "skip_logits"}  # which the Trainer passes
    return others | {"skip_logits": False} if any(is_ligers) else others
