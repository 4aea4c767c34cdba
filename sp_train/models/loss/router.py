"""The router's auxiliary loss, by the model's own function, while each rank keeps only its own router logits.

That function weighs the tokens by the padding mask, sums over them, and divides by the sum of the weights. So it is
handed weights for this rank's tokens, under which both sides of such a division are first summed over the group. A
token that several rows share weighs once for each.
"""

import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from sp_train.batch.partition import Partition
from sp_train.batch.unpadded import IGNORED
from sp_train.comm.collectives import all_reduce
from sp_train.comm.groups import Group
from sp_train.compat.patching import surrounded
from sp_train.errors import UnsupportedModelError
from sp_train.models.context import ForwardContext, LabelledTokens, active_context
from sp_train.models.sharding import Inputs, Sharding

BALANCING = "load_balancing_loss_func"  # in a model's file


class _PartialSum(Tensor):
    """This rank's token weights, and whatever is computed from them."""

    DIVISIONS: ClassVar = (Tensor.__truediv__, Tensor.div, torch.div)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func in cls.DIVISIONS and len(args) == 2 and all(isinstance(x, cls) for x in args):
            context = active_context()
            assert context is not None
            return _total(args[0], context.partition.group) / _total(args[1], context.partition.group)
        return super().__torch_function__(func, types, args, kwargs)


def _total(part: Tensor, group: Group) -> Tensor:
    return all_reduce(part.as_subclass(Tensor), group)


def balances_experts(model: PreTrainedModel, inputs: dict[str, Any]) -> bool:
    wanted = inputs.get("output_router_logits")
    if wanted is None:
        wanted = getattr(model.config.get_text_config(), "output_router_logits", False)
    return bool(wanted) and BALANCING in inspect.unwrap(type(model).forward).__code__.co_names


def with_local_routing(partition: Partition, forward: Callable[..., ModelOutput], **inputs: Any) -> ModelOutput:
    """Runs a language model's forward. Its result has no router logits, since no rank holds them all."""
    weights = partition.copies()[None].to(inputs["labels"].device, non_blocking=True)
    outputs = forward(**inputs | {"attention_mask": weights.as_subclass(_PartialSum)})
    if isinstance(outputs.loss, _PartialSum):
        raise UnsupportedModelError(
            "The model's auxiliary loss is no mean over tokens, so it needs the whole batch's router logits. "
            "Set keep_logits=True in sp_train.enable."
        )
    return type(outputs)(**{**outputs, "router_logits": None})


def balancing_by_document(
    sharding: Sharding, inputs: Inputs, latest: Callable[[], ForwardContext]
) -> AbstractContextManager[None]:
    """Inside, under `per_sample`, the router's loss is the mean of each document's own, weighted by its labels.

    `latest` gives the context of the backbone's latest call.
    """
    if not sharding.per_sample:
        return nullcontext()
    bases = type(sharding.parts.model).__mro__
    for forward in (inspect.unwrap(vars(base)["forward"]) for base in bases if "forward" in vars(base)):
        if BALANCING in forward.__code__.co_names:
            file = sys.modules[forward.__globals__["__name__"]]
            return surrounded(file, BALANCING, partial(_by_document, inputs, latest))
    return nullcontext()


def _by_document(
    inputs: Inputs,
    latest: Callable[[], ForwardContext],
    own: Callable[..., Tensor],
    layers: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """The model's function sums over layers as it does over tokens, so a document's layers go in as one."""
    context = latest()
    partition, unpadded = context.partition, context.partition.unpadded
    if not isinstance(layers, tuple):
        return own(layers, *args, **kwargs)
    documents = unpadded.per_token(torch.arange(len(unpadded.cu_seqlens) - 1))
    labels = documents[unpadded.pick(unpadded.targets(inputs)) != IGNORED].bincount(
        minlength=len(unpadded.cu_seqlens) - 1
    )
    rows, kind = unpadded.flat_index, Tensor
    if isinstance(context.output, LabelledTokens) and context.output.local_routing:
        mine = torch.isin(partition.positions, partition.own)
        own_positions, order = partition.own.sort()
        rows, kind = order[torch.searchsorted(own_positions, partition.positions[mine])], _PartialSum
        documents = documents[mine]

    rows = rows.to(layers[0].device, non_blocking=True)
    stacked = torch.stack([logits.index_select(0, rows) for logits in layers], 1)
    total = stacked[:0].float().sum()
    for logits, count in zip(
        stacked.split(documents.bincount(minlength=len(labels)).tolist()), labels.tolist(), strict=True
    ):
        if count:
            weights = torch.ones(1, logits.shape[:2].numel(), device=logits.device).as_subclass(kind)
            call = inspect.signature(own).bind((logits.flatten(0, 1),), *args, **kwargs)
            call.arguments["attention_mask"] = weights
            total = total + own(*call.args, **call.kwargs) * (count / int(labels.sum()))
    return total
