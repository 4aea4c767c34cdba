"""Shards a mixer. Its own forward runs on this rank's tokens, and finds our functions in place of those that mix."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from sp_train.batch.partition import with_dummy_token
from sp_train.compat.hub_kernels import kernel_function
from sp_train.models.context import ForwardContext, Prefill, ShardedMask
from sp_train.models.hooks.rebinding import own_forward, rebound, replace_forward
from sp_train.models.mixers.order import TokenOrder
from sp_train.models.mixers.recurrence import Operands, Scan, head_parts, recur, zero_states

CONVOLUTION = "causal_conv1d_forward"


@dataclass
class MixerState:
    """What one mixer carries from a chunk of a prompt to the next. A row with no tokens in a chunk keeps its own."""

    columns: Tensor  # [batch]: where each row goes on. See `TokenOrder.of`.
    convolution: Tensor | None = None  # [batch, kernel size - 1, channels], the last inputs, alike on every rank
    convolution_index: int = 0  # among its layer's, in the cache
    recurrence: Tensor | None = None  # [batch, this rank's heads, key dim, value dim / head_parts]
    head_parts: int = 1
    values_first: bool = False  # whether the model's cache has the last two axes the other way round


@dataclass(frozen=True)
class MixerCall:
    """One call of a sharded mixer."""

    module: nn.Module
    order: TokenOrder
    state: MixerState | None  # only in a prefill

    def own(self, name: str) -> Callable[..., Any]:
        """The model's function of that name, or the fast kernel that has taken its place."""
        return kernel_function(self.module, own_forward(self.module).__globals__[name])

    def rows(self, states: Tensor) -> Tensor:
        """`[1, tokens, ...]` without the batch axis, and without a dummy token."""
        return states.squeeze(0)[: len(self.order.own)]

    def recur(self, kernel: Scan, operands: Operands) -> Tensor:
        """`[1, tokens, heads, value dim]`."""
        order, state = self.order, self.state
        if state is None:
            return with_dummy_token(recur(kernel, operands, order)[0])[None]
        if state.recurrence is None:
            state.recurrence = zero_states(operands, order, len(state.columns))
            state.head_parts = head_parts(operands.values, order.group.size)
        output, ends = recur(kernel, operands, order, order.rows.take(state.recurrence))
        order.rows.put(state.recurrence, cast(Tensor, ends))
        return with_dummy_token(output)[None]


def shard_mixer(module: nn.Module, recurrence: Mapping[str, Callable[..., Any]] | None = None) -> None:
    """`recurrence` has our functions by the model's names. Each takes a `MixerCall`, and then the model's arguments."""
    # A bias makes something of zeros, so the plain model's state begins with the padding on the left.
    biased = any(isinstance(part, nn.Linear) and part.bias is not None for part in module.modules())
    replace_forward(module, partial(_mix, {CONVOLUTION: _convolve, **(recurrence or {})}, 0 if biased else -1))


def with_mask(mask: Tensor | None, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    """A mixer's arguments, with this in place of the mask that carried the context."""

    def replaced(value: Any) -> Any:
        return mask if isinstance(value, ShardedMask) else value

    return tuple(map(replaced, args)), {name: replaced(value) for name, value in kwargs.items()}


def _mix(
    functions: Mapping[str, Callable[..., Any]],
    first_column: int,
    module: nn.Module,
    context: ForwardContext,
    hidden_states: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    columns, state = torch.full(context.partition.unpadded.shape[:1], first_column), None
    if isinstance(context.mode, Prefill):
        state = cast(MixerState, context.mode.carried.setdefault(module, MixerState(columns)))
    order = TokenOrder.of(context.partition, state.columns if state else columns)
    if state:
        order.rows.put(state.columns, order.ends)

    call = MixerCall(module, order, state)
    forward = rebound(module, {name: partial(function, call) for name, function in functions.items()})
    args, kwargs = with_mask(order.padding_mask(hidden_states.device), args, kwargs)
    return order.without_padding(forward(order.with_padding(hidden_states), *args, **kwargs))


def _convolve(
    call: MixerCall,
    conv1d: nn.Conv1d,
    inputs: Tensor,  # [1, channels, tokens]
    cache: None,
    layer_idx: int,
    activation: str | None = None,
    state_idx: int = 0,
    **_: Any,
) -> Tensor:
    own = own_forward(call.module).__globals__[CONVOLUTION]

    def kernel(rows: Tensor) -> Tensor:
        return own(conv1d, rows.T[None], None, layer_idx, activation=activation).squeeze(0).T

    order, state, rows = call.order, call.state, call.rows(inputs.mT)
    reach = conv1d.kernel_size[0] - 1
    plan = order.convolution(reach, with_ends=state is not None)
    if state is None:
        return with_dummy_token(plan.convolve(kernel, rows)[0]).T[None]
    if state.convolution is None:
        state.convolution = rows.new_zeros(len(state.columns), reach, rows.shape[1])
        state.convolution_index = state_idx
    output, ends = plan.convolve(kernel, rows, order.rows.take(state.convolution))
    order.rows.put(state.convolution, cast(Tensor, ends))
    return with_dummy_token(output).T[None]
