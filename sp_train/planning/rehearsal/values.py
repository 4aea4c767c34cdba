"""The values of a `meta` tensor, for those that follow from the host's values alone. A copy on the host has them."""

import torch
from torch import Tensor

# Larger results are activations, which no code reads back.
MOST_INTEGERS = 2**26
MOST_FLOATS = 2**22
_VALUES = "sp_train_values"  # the attribute of a meta storage that holds its copy


def has_values(x: Tensor) -> bool:
    return not x.is_meta or hasattr(x.untyped_storage(), _VALUES)


def worth_keeping(x: Tensor) -> bool:
    return x.itemsize >= 4 and x.numel() <= MOST_FLOATS if x.is_floating_point() else x.numel() <= MOST_INTEGERS


def keep_values(x: Tensor, values: Tensor) -> None:
    if values.stride() != x.stride() or values.storage_offset():
        values = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype).copy_(values)
    setattr(x.untyped_storage(), _VALUES, values.untyped_storage())


def forget_values(x: Tensor) -> None:
    vars(x.untyped_storage()).pop(_VALUES, None)


def values_of(x: Tensor) -> Tensor:
    if not x.is_meta:
        return x
    storage = getattr(x.untyped_storage(), _VALUES)
    return torch.empty(0, dtype=x.dtype).set_(storage, x.storage_offset(), x.shape, x.stride())
