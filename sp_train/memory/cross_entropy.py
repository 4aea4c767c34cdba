"""Cross-entropy in one fp32 copy of the logits, which becomes their gradient. Torch's own holds three."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from sp_train.compat.torch import backward_keeps_graph


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Each row's loss, in fp32, for `logits` `[rows, vocabulary]` and `targets` `[rows]`. No target is ignored."""
    return _CrossEntropy.apply(logits, targets[:, None])


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        shifted = logits.to(torch.float32, copy=True)
        shifted -= shifted.amax(1, keepdim=True)
        picked = shifted.gather(1, targets)
        odds = shifted.exp_()
        total = odds.sum(1, keepdim=True)
        ctx.save_for_backward(odds, total, targets)
        ctx.dtype = logits.dtype
        return (total.log() - picked).squeeze(1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        odds, total, targets = ctx.saved_tensors
        scale, grad = Tensor.mul if backward_keeps_graph() else Tensor.mul_, grad[:, None]
        return scale(odds, grad / total).scatter_add_(1, targets, -grad).to(ctx.dtype), None
