"""The router's auxiliary loss, by the model's own function, while each rank keeps only its own router logits.

That function weighs the tokens by the padding mask, sums over them, and divides by the sum of the weights. So it is
handed weights for this rank's tokens, under which both sides of such a division are first summed over the group. A
token that several rows share weighs once for each.
"""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from sp_train.batch.partition import Partition
from sp_train.comm.collectives import all_reduce
from sp_train.comm.groups import Group
from sp_train.errors import UnsupportedModelError
from sp_train.models.context import active_context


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
    return bool(wanted) and "load_balancing_loss_func" in inspect.unwrap(type(model).forward).__code__.co_names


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
