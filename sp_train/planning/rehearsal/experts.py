"""Plays one of the ranks that divide a model's experts, through transformers' own dispatch. All are evenly loaded."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.distributed import expert_parallel

from sp_train.comm.collectives import all_to_all
from sp_train.comm.groups import Group
from sp_train.compat.patching import shadowed
from sp_train.planning.rehearsal.values import forget_values
from sp_train.planning.shape import divisible_experts


def divide_experts(model: nn.Module, group: Group) -> None:
    """Leaves each layer this rank's experts, and sends its tokens through the `group`. The weights are on `meta`."""
    for experts in divisible_experts(model):
        experts.num_experts //= group.size
        experts._is_expert_parallel = True  # as transformers marks them, and as tiled layers know them
        for name, weight in list(experts.named_parameters(recurse=False)):
            setattr(experts, name, nn.Parameter(weight[: experts.num_experts].clone(), weight.requires_grad))
        experts.forward = partial(_routed_on_meta, experts.forward)
        meshes = (SimpleNamespace(get_group=lambda: group, size=lambda size=size: size) for size in (group.size, 1))
        with shadowed(expert_parallel, "get_process_group_ranks", id):
            dispatch = expert_parallel.AllToAllEP(experts, *meshes)
        experts.forward = partial(_evenly, dispatch, experts.num_experts * group.size)


def _evenly(dispatch: Callable[..., Tensor], experts: int, states: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """The router's choice depends on the weights, so the tokens go to the experts in turn."""
    in_turn = torch.arange(chosen.numel(), device=chosen.device).view(chosen.shape) % experts
    with ExitStack() as stack:
        stack.enter_context(shadowed(expert_parallel, "all_to_all_single", _send_counts))
        stack.enter_context(shadowed(expert_parallel, "all_to_all_single_autograd", _send_tokens))
        return dispatch(states, in_turn, weights).to(states.dtype)


def _routed_on_meta(forward: Callable[..., Tensor], tokens: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """The experts count their tokens with an operator that the host has only for floats."""
    forget_values(chosen)
    return forward(tokens, chosen, weights)


def _send_counts(received: Tensor, sent: Tensor, group: Any) -> None:
    received.copy_(sent)


def _send_tokens(tokens: Tensor, receive: list[int], send: list[int], group: Group) -> Tensor:
    return all_to_all(tokens, send, receive, group)
