"""Qwen4's n-gram embedding, which is followed by a dilated convolution. Both look a few tokens back."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sp_train.batch.partition import with_dummy_token
from sp_train.compat.layers import NGRAM_CONVOLUTION
from sp_train.compat.patching import surrounded
from sp_train.models.context import ForwardContext
from sp_train.models.hooks.rebinding import rebound, replace_forward
from sp_train.models.mixers.layer import with_mask
from sp_train.models.mixers.order import TokenOrder

NGRAM_EMBEDDING = "ple_embedding"


def shard_ngrams(module: nn.Module) -> None:
    replace_forward(module, _mix)


def _mix(module: Any, context: ForwardContext, states: Tensor, ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    order, embedding = TokenOrder.of(context.partition), getattr(module, NGRAM_EMBEDDING)

    def looking_back(reach: int, kernel: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        rows = inputs[0, : len(order.own)]
        return with_dummy_token(order.convolution(reach, False).convolve(lambda x: kernel(x[None])[0], rows)[0])[None]

    def embed(own: Callable[..., Tensor], *_: Any, **__: Any) -> Tensor:
        # The model reads the end token before a document and in its padding, where a convolution's buffer has zeros.
        end = embedding.eos_token_id
        shifted = order.with_padding((ids - end).to(torch.int32)[..., None])
        return looking_back(embedding.context_len, lambda x: own(x[..., 0] + end, None), shifted)

    def convolve(own: Callable[..., Tensor], inputs: Tensor, *_: Any, **__: Any) -> Tensor:
        return looking_back(module.short_conv_state_len, lambda x: own(x, None), inputs)

    args, kwargs = with_mask(order.padding_mask(states.device), args, kwargs)
    with surrounded(embedding, "forward", embed), surrounded(module, NGRAM_CONVOLUTION, convolve):
        return order.without_padding(rebound(module, {})(order.with_padding(states), ids, *args, **kwargs))
