"""What ZeRO-3 has done to a module's weights. It reads DeepSpeed's marks, and does not import it."""

import torch
from torch import Tensor, nn


def is_partitioned(parameter: Tensor) -> bool:
    return hasattr(parameter, "ds_id")


def whole_shape(parameter: Tensor) -> torch.Size:
    return getattr(parameter, "ds_shape", parameter.shape)


def gathers_once(module: nn.Module) -> bool:
    """Whether ranks may call this module's children unequally often. ZeRO-3 gathers weights at each such call."""
    children = (parameter for child in module.children() for parameter in child.parameters())
    return not any(map(is_partitioned, children)) or bool(getattr(module, "_z3_leaf", False))
