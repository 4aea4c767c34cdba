"""The fallback for any other layer that mixes tokens: every rank runs it on whole documents."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sp_train.batch.order import TokenOrder
from sp_train.comm.collectives import all_gather
from sp_train.errors import UnsupportedModelError
from sp_train.layout.rows import Rows
from sp_train.models.context import ForwardContext, Training
from sp_train.models.hooks.rebinding import shard_forward
from sp_train.models.mixers.layer import as_one_row


def replicate(module: nn.Module) -> None:
    """Every rank calls the module on each document alone, with no mask."""
    shard_forward(module, _mix)
    # Groups differ in their numbers of documents, so ZeRO-3 has to gather the module's weights all at once.
    if "_sp_train_replicated" not in vars(module):  # a model that has changed is sharded again
        vars(module)["_sp_train_replicated"] = True
        module.register_forward_pre_hook(_positional, with_kwargs=True, prepend=True)


def _positional(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    """ZeRO-3 takes such a module's backward to be over when that of its positional inputs is."""
    kwargs = dict(kwargs)
    states, *rest = args or [kwargs.pop("hidden_states")]
    if torch.is_grad_enabled() and not states.requires_grad:
        states = states.detach().requires_grad_()
    return (states, *rest), kwargs


def _mix(
    module: nn.Module,
    forward: Callable[..., Tensor],
    context: ForwardContext,
    /,
    hidden_states: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    if not isinstance(context.mode, Training):
        raise UnsupportedModelError(
            f"{type(module).__name__} is replicated, and keeps no state for generation. Generate with the plain model."
        )
    order, (args, kwargs) = TokenOrder.of(context.partition, "inner"), as_one_row(None, args, kwargs)
    own = order.with_padding(hidden_states)[0, : len(order.own)]
    whole = order.by_slot.take(all_gather(own, order.placement.counts, order.group))
    documents = whole.split(order.forest.ends.diff(prepend=torch.tensor([-1])).tolist())
    mixed = torch.cat([forward(document[None], *args, **kwargs)[0] for document in documents] or [whole])
    return order.without_padding(Rows(order.own).take(mixed)[None])
