"""Small changes of shape and dtype that fused kernels ask for."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def widen(x: Tensor, width: int) -> Tensor:
    """`x` with a dense last dimension of `width`. Added zeros change no score, and only add zeros to the results."""
    if x.shape[-1] < width:
        x = pad(x, (0, width - x.shape[-1]))
    return x if x.stride(-1) == 1 else x.contiguous()


def aligned(x: Tensor, width: int) -> Tensor:
    """As `widen`. CUDA kernels load 16 bytes at a time, and do not all check that they may."""
    x = widen(x, width)
    fits = x.storage_offset() % 8 == 0 and all(stride and stride % 8 == 0 for stride in x.stride()[:-1])
    return x if fits else x.clone(memory_format=torch.contiguous_format)


def dense(x: Tensor) -> Tensor:
    """Contiguous, from a 16-byte border on. A slice of one head is contiguous wherever it starts."""
    fits = x.is_contiguous() and x.storage_offset() * x.itemsize % 16 == 0
    return x if fits else x.clone(memory_format=torch.contiguous_format)


def precise(dtype: torch.dtype) -> torch.dtype:
    """In which values of this dtype are summed."""
    return torch.promote_types(dtype, torch.float32)


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
