"""Shards a gated delta net. Its own forward runs, and finds our functions in place of the two that mix tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

from torch import Tensor, nn

from sp_train.batch.partition import with_dummy_token
from sp_train.integrations.hub_kernels import kernel_function
from sp_train.models.context import ForwardContext, Prefill
from sp_train.models.mixers.convolution import convolve
from sp_train.models.mixers.order import TokenOrder, wrap_mixer
from sp_train.models.mixers.recurrence import recur
from sp_train.models.rebinding import own_forward, rebound

CONVOLUTION, RULE = "causal_conv1d_forward", "torch_chunk_gated_delta_rule"


@dataclass
class State:
    """What one layer carries from a call to the next, in `Prefill.carried`. A row with no tokens keeps its own."""

    convolution: Tensor | None = None  # [batch, kernel size - 1, channels], the last inputs, alike on every rank
    recurrence: Tensor | None = None  # [batch, this rank's heads, key dim, value dim]


def shard_delta_net(module: nn.Module) -> None:
    wrap_mixer(module, _mix)


def _mix(module: nn.Module, context: ForwardContext, order: TokenOrder, *args: Any, **kwargs: Any) -> Tensor:
    names, state = own_forward(module).__globals__, None
    if isinstance(context.mode, Prefill):
        state = cast(State, context.mode.carried.setdefault(module, State()))
    rule = kernel_function(module, names[RULE])
    ours = {
        CONVOLUTION: partial(_convolution, names[CONVOLUTION], order, state),
        RULE: partial(_rule, rule, order, state),
    }
    return rebound(module, ours)(*args, **kwargs)


def _convolution(
    own: Callable[..., Tensor],
    order: TokenOrder,
    state: State | None,
    conv1d: nn.Conv1d,
    inputs: Tensor,  # [1, channels, tokens]
    cache: None,
    layer_idx: int,
    activation: str | None = None,
    **_: Any,
) -> Tensor:
    def kernel(rows: Tensor) -> Tensor:
        return own(conv1d, rows.T[None], None, layer_idx, activation=activation)[0].T

    rows, reach = inputs[0].T[: len(order.own)], conv1d.kernel_size[0] - 1
    if state and state.convolution is None:
        state.convolution = rows.new_zeros(order.batch, reach, rows.shape[1])
    out, ends = convolve(kernel, rows, reach, order, state.convolution if state else None)
    if state:
        state.convolution = ends
    return with_dummy_token(out).T[None]


def _rule(
    own: Callable[..., Any],
    order: TokenOrder,
    state: State | None,
    *qkv: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    rule = partial(own, use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel)
    inputs = [x[0, : len(order.own)] for x in (*qkv, g, beta)]
    out, ends = recur(rule, inputs, order, state.recurrence if state else None, carry=state is not None)
    if state:
        state.recurrence = ends
    return with_dummy_token(out)[None], None
