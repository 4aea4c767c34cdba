"""Cross-entropy with one fp32 copy of the logits, in few passes over it. Torch's own holds three."""

from typing import Any

import torch
from torch import Tensor, nn

from sp_train.kernels.fused import Fused
from sp_train.memory.replay import first_order_only


def _cross_entropy(logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
    """Each row's loss, in fp32, for `logits` `[rows, vocabulary]` and `targets` `[rows]`. No target is ignored.

    `smoothing` is the `label_smoothing` of torch's function: the share of each target that is spread over all ids.
    """
    return nn.functional.cross_entropy(logits.float(), targets, reduction="none", label_smoothing=smoothing)


def _eager(logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
    return _CrossEntropy.apply(logits, targets[:, None], smoothing)


cross_entropy = Fused(_cross_entropy, eager=_eager)


class _CrossEntropy(torch.autograd.Function):
    """Each change of dtype is left to an operator that passes over the logits anyway."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
        shifted = torch.empty_like(logits, dtype=torch.float32)
        torch.sub(logits, logits.amax(1, keepdim=True).float(), out=shifted)
        expected = shifted.gather(1, targets)
        if smoothing:
            expected.lerp_(shifted.mean(1, keepdim=True), smoothing)
        odds = shifted.exp_()
        total = odds.sum(1, keepdim=True)
        ctx.save_for_backward(odds, total, targets)
        ctx.dtype, ctx.smoothing = logits.dtype, smoothing
        return (total.log() - expected).squeeze(1)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        odds, total, targets = ctx.saved_tensors
        grad = grad[:, None]
        scale, spread = grad / total, grad * (-ctx.smoothing / odds.shape[1])
        # The target's entry is a small difference of large terms, so it is rounded only at the end.
        at_target = odds.gather(1, targets) * scale + spread - grad * (1 - ctx.smoothing)
        result = torch.empty_like(odds, dtype=ctx.dtype)
        if ctx.smoothing:
            torch.addcmul(spread, odds, scale, out=result)
        else:
            torch.mul(odds, scale, out=result)
        return result.scatter_(1, targets, at_target.to(ctx.dtype)), None, None
