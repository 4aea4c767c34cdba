"""Shards a mixer. Its own forward runs on this rank's tokens, and finds our functions in place of those that mix."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import Cache

from sp_train.batch.order import TokenOrder
from sp_train.batch.partition import with_dummy_token
from sp_train.batch.paths import Padding
from sp_train.models.context import ForwardContext, ShardedMask
from sp_train.models.hooks.carried import Carried, carried_through
from sp_train.models.hooks.keywords import refuse_unread
from sp_train.models.hooks.rebinding import names_used, redirected, shard_forward
from sp_train.models.mixers.limits import convolve_in_pieces
from sp_train.models.mixers.recurrence import Operands, Scan, States, head_parts, recur

CONVOLUTION = "causal_conv1d_forward"


@dataclass
class MixerState(Carried):
    """What one mixer carries from a chunk of a prompt to the next, and from the last to the model's cache."""

    kept: dict[int, Tensor] = field(default_factory=dict)  # see `Lookback`; by the convolution's index in the cache
    # The same as the cache has them, `[documents, channels, tokens]`.
    convolutions: dict[int, Callable[[], Tensor]] = field(default_factory=dict)
    recurrence: States = field(default_factory=dict)
    ends: list[int] = field(default_factory=list)  # the key of each document's last state in `recurrence`
    head_parts: int = 1
    values_first: bool = False  # whether the model's cache has a state's last two axes the other way round


@dataclass(frozen=True)
class MixerCall:
    """One call of a sharded mixer."""

    module: nn.Module
    order: TokenOrder
    state: MixerState  # empty, and dropped afterwards, outside a prompt

    @classmethod
    def begin(cls, module: nn.Module, context: ForwardContext, padding: Padding) -> "MixerCall":
        return cls(module, *carried_through(module, context, padding, MixerState))

    def rows(self, states: Tensor) -> Tensor:
        """`[1, tokens, ...]` without the batch axis, and without a dummy token."""
        return states.squeeze(0)[: len(self.order.own)]

    def look_back(
        self,
        kernel: Callable[[Tensor], Tensor],
        inputs: Tensor,
        reach: int,
        index: int,
        cached: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """Applies a causal `kernel` of `[tokens, channels]`, which reads `reach` rows back, to `[1, tokens, channels]`.

        `cached` turns each document's last `[reach, channels]` into the model's convolution state number `index`.
        """
        plan, state, documents = self.order.lookback(reach), self.state, len(self.order.forest.ends)
        buffer = plan.lay_out(self.rows(inputs), state.kept.get(index))
        if self.order.in_prompt:
            kept = state.kept[index] = plan.kept.take(buffer).clone()
            state.convolutions[index] = lambda: cached(plan.at_ends(kept, documents))
        return with_dummy_token(plan.own.take(kernel(buffer)))[None]

    def recur(self, kernel: Scan, operands: Operands) -> Tensor:
        """`[1, tokens, heads, value dim]`."""
        order, state = self.order, self.state
        output, state.recurrence = recur(kernel, operands, order, state.recurrence)
        state.ends, state.head_parts = order.forest.ends.tolist(), head_parts(operands.values, order.group.size)
        return with_dummy_token(output)[None]


def shard_mixer(
    module: nn.Module, recurrence: Mapping[str, Callable[..., Any]] | None = None, optional: str = ""
) -> None:
    """`recurrence` has our functions by the model's names. Each takes a `MixerCall`, the model's function, and its
    arguments. The forward must call all but the `optional` one.
    """
    shard_forward(module, partial(_mix, {CONVOLUTION: _convolve, **(recurrence or {})}, optional))


def reads_left_padding(module: nn.Module) -> bool:
    """Padding reaches a mixer as zeros. With a bias, those before a row change the plain model's state."""
    linears = (part for part in module.modules() if isinstance(part, nn.Linear))
    return CONVOLUTION in names_used(module) and any(linear.bias is not None for linear in linears)


def as_one_row(mask: Tensor | None, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    """A mixer's arguments, with this `mask` in place of the one that carried the context, and with no cache."""

    def replaced(value: Any) -> Any:
        if isinstance(value, ShardedMask):
            return mask
        return None if isinstance(value, Cache) else value

    return tuple(map(replaced, args)), {name: replaced(value) for name, value in kwargs.items()}


def _mix(
    functions: Mapping[str, Callable[..., Any]],
    optional: str,
    module: nn.Module,
    forward: Callable[..., Tensor],
    context: ForwardContext,
    /,
    hidden_states: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    call = MixerCall.begin(module, context, "left" if reads_left_padding(module) else "inner")
    args, kwargs = as_one_row(call.order.padding_mask(hidden_states.device), args, kwargs)
    with redirected(module, {name: partial(function, call) for name, function in functions.items()}, optional):
        return call.order.without_padding(forward(call.order.with_padding(hidden_states), *args, **kwargs))


def _convolve(
    call: MixerCall,
    own: Callable[..., Tensor],
    conv1d: nn.Conv1d,
    inputs: Tensor,  # [1, channels, tokens]
    cache: None,
    layer_idx: int,
    activation: str | None = None,
    state_idx: int = 0,
    **unread: Any,
) -> Tensor:
    refuse_unread(call.module, unread)

    def kernel(rows: Tensor) -> Tensor:
        return own(conv1d, rows.T[None], None, layer_idx, activation=activation).squeeze(0).T

    def cached(rows: Tensor) -> Tensor:  # the model keeps one more input than the next token reads
        return nn.functional.pad(rows.mT, (1, 0))

    reach = conv1d.kernel_size[0] - 1
    return call.look_back(partial(convolve_in_pieces, kernel, reach=reach), inputs.mT, reach, state_idx, cached).mT
