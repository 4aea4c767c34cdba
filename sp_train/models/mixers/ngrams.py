"""Qwen4's n-gram embedding, which is followed by a dilated convolution. Both look a few tokens back."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sp_train.compat.layers import NGRAM_CONVOLUTION
from sp_train.compat.patching import surrounded
from sp_train.models.context import ForwardContext
from sp_train.models.hooks.keywords import refuse_unread
from sp_train.models.hooks.rebinding import shard_forward
from sp_train.models.mixers.layer import MixerCall, as_one_row
from sp_train.models.mixers.limits import convolve_in_pieces

NGRAM_EMBEDDING = "ple_embedding"
CONVOLUTION_STATE, IDS_STATE = 1, 2  # among the layer's convolution states in the model's cache


def shard_ngrams(module: nn.Module) -> None:
    shard_forward(module, _mix)


def _mix(
    module: Any,
    forward: Callable[..., Tensor],
    context: ForwardContext,
    states: Tensor,
    ids: Tensor,
    /,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    call, embedding = MixerCall.begin(module, context, "inner"), getattr(module, NGRAM_EMBEDDING)
    order, end = call.order, embedding.eos_token_id

    def embed(own: Callable[..., Tensor], ids: Tensor, cache: None, **unread: Any) -> Tensor:
        refuse_unread(module, unread)

        # The model reads the end token before a document and in its padding, where the buffer has zeros.
        def restored(rows: Tensor) -> Tensor:
            return rows[..., 0].long() + end

        shifted, reach = order.with_padding((ids - end).to(torch.int32)[..., None]), embedding.context_len
        return call.look_back(lambda rows: own(restored(rows[None]), None)[0], shifted, reach, IDS_STATE, restored)

    def convolve(own: Callable[..., Tensor], inputs: Tensor, cache: None, **unread: Any) -> Tensor:
        refuse_unread(module, unread)
        reach = module.short_conv_state_len
        kernel = partial(convolve_in_pieces, lambda rows: own(rows[None], None)[0], reach=reach)
        return call.look_back(kernel, inputs, reach, CONVOLUTION_STATE, lambda rows: rows.mT)

    args, kwargs = as_one_row(order.padding_mask(states.device), args, kwargs)
    with surrounded(embedding, "forward", embed), surrounded(module, NGRAM_CONVOLUTION, convolve):
        return order.without_padding(forward(order.with_padding(states), ids, *args, **kwargs))
