"""Small changes of shape that fused kernels ask for."""

from torch import Tensor
from torch.nn.functional import pad


def widen(x: Tensor, width: int) -> Tensor:
    """`x` with a dense last dimension of `width`. Added zeros change no score, and only add zeros to the results."""
    if x.shape[-1] < width:
        x = pad(x, (0, width - x.shape[-1]))
    return x if x.stride(-1) == 1 else x.contiguous()


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
