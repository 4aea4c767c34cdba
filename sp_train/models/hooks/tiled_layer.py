"""Runs a decoder layer's own forward by tiles of tokens, in passes that end where the layer mixes tokens.

    pass 0    each tile runs until it calls attention, and leaves its q, k and v
              attention runs once, on all of this rank's tokens
    pass 1    each tile runs from the start again, and attention hands it its rows of that output

A mixer ends a pass as attention does, and so do divided experts.
Each pass is a `tiled_many`, whose backward goes by tiles too.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sp_train.compat.layers import record, recorded_inside_layers, recording_apart
from sp_train.compat.patching import surrounded
from sp_train.compat.torch import CALL
from sp_train.memory.offload import HostStore
from sp_train.memory.randomness import RandomState
from sp_train.memory.tiles import tiled_many
from sp_train.models.context import AcrossTokens, ForwardContext, ShardedMask, TileMask
from sp_train.models.hooks.experts import divided_experts, end_pass_at_experts
from sp_train.models.sharding import Inputs

# The layers' arguments that have an entry for each token, and along which axis. A tile gets all others whole.
TOKEN_AXES = {"position_embeddings": -2, "position_ids": -1}


@torch.compiler.disable
def run_by_tiles(
    context: ForwardContext,
    layer: nn.Module,
    forward: Callable[..., Tensor],
    states: Tensor,
    arguments: Inputs,
    tokens: int,
    mixers: Sequence[nn.Module],
    host: HostStore | None,
) -> Tensor:
    """`forward(states, **arguments)`, for `states` `[1, this rank's tokens, hidden]`, in tiles of `tokens`."""
    experts = dict.fromkeys(divided_experts(layer), context.expert_tiles) if context.expert_tiles else {}
    foreign = layer in context.sharding.changes.with_code
    tiles = _Tiles(forward, arguments, mixers, experts, recorded_inside_layers())
    given = [x for value in arguments.values() for x in (value if isinstance(value, tuple) else [value])]
    weights = [*layer.parameters(), *(x for x in given if isinstance(x, Tensor))]  # a rotary table may be learned

    inputs = [states.squeeze(0)]  # and then each mixing's output
    while True:
        end = _End()
        results = tiled_many(partial(tiles.run, end), inputs, weights, tokens, layer, foreign)
        if end.mix is None:
            break
        if host and len(inputs) == 1 and results[0].requires_grad:  # backward is past its peak of memory here
            results[0].register_hook(lambda _: host.prefetch_earlier())
        inputs.append(end.mix(*results))
        del results

    output, *recorded = results
    for key, values in zip(end.recorded, recorded, strict=True):
        record(key, values.movedim(0, -2))
    return output[None]


@dataclass
class _End:
    """How a pass has ended: where tokens are mixed, or else at the layer's end."""

    mix: Callable[..., Tensor] | None = None
    recorded: list[str] = field(default_factory=list)  # the key of each result after the layer's output


class _EndOfPass(Exception):
    """Leaves the layer's forward, at a mixing whose output is not known yet."""

    def __init__(self, mix: Callable[..., Tensor], operands: Sequence[Tensor]) -> None:
        self.mix, self.operands = mix, operands


@dataclass(frozen=True)
class _Tiles:
    """The autograd graph keeps this, so it must hold no hidden states."""

    forward: Callable[..., Tensor]
    arguments: Inputs
    mixers: Sequence[nn.Module]
    experts: dict[nn.Module, int]  # those that are divided among the ranks, and their number of tiles
    recorded_keys: list[str]
    # By a tile's first row, where each pass began. What runs again must draw the same dropout.
    random: dict[int, list[RandomState]] = field(default_factory=dict)
    # What a mixer returns after its states, such as an attention module's None for its weights.
    trailing: dict[nn.Module, list[Any]] = field(default_factory=dict)

    def run(self, end: _End, inputs: Sequence[Tensor], rows: slice) -> Sequence[Tensor]:
        states, *mixed = inputs
        starts = self.random.setdefault(rows.start, [])
        if len(starts) < len(inputs):
            starts.append(RandomState(states.device))
        starts[0].restore()
        known = zip(mixed, starts[1:], strict=False)

        def across_tokens(mix: Callable[..., Tensor], operands: Sequence[Tensor]) -> Tensor:
            if (earlier := next(known, None)) is None:
                raise _EndOfPass(mix, operands)
            output, start = earlier
            start.restore()
            return output

        arguments = {name: _for_tile(name, value, rows, across_tokens) for name, value in self.arguments.items()}
        wholes = {id(part): self.arguments[name] for name, part in arguments.items()}
        with ExitStack() as stack:
            recorded = stack.enter_context(recording_apart(self.recorded_keys))
            for mixer in self.mixers:
                stack.enter_context(surrounded(mixer, "forward", partial(self._mix, mixer, wholes, across_tokens)))
            for experts, count in self.experts.items():
                stack.enter_context(
                    surrounded(experts, CALL, partial(end_pass_at_experts, experts, count, across_tokens))
                )
            try:
                output = self.forward(states[None], **arguments)
            except _EndOfPass as reached:
                end.mix = reached.mix
                return reached.operands
        end.recorded = [key for key, values in recorded.items() for _ in values]
        return output.squeeze(0), *(x.movedim(-2, 0) for values in recorded.values() for x in values)

    def _mix(
        self,
        mixer: nn.Module,
        wholes: dict[int, Any],
        across_tokens: AcrossTokens,
        forward: Callable[..., Any],
        /,
        hidden_states: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """A mixer's forward, for one tile. `wholes` has the layer's arguments, by the id of the tile's part of each."""
        args = tuple(wholes.get(id(value), value) for value in args)
        kwargs = {name: wholes.get(id(value), value) for name, value in kwargs.items()}

        def mix(rows: Tensor) -> Tensor:
            output = forward(rows[None], *args, **kwargs)
            if isinstance(output, tuple):
                output, *self.trailing[mixer] = output
            return output.squeeze(0)

        output = across_tokens(mix, [hidden_states.squeeze(0)])[None]
        return (output, *self.trailing[mixer]) if mixer in self.trailing else output


def _for_tile(name: str, value: Any, rows: slice, across_tokens: AcrossTokens) -> Any:
    if isinstance(value, ShardedMask):
        return TileMask(value, across_tokens)
    if name not in TOKEN_AXES or value is None:
        return value
    if isinstance(value, tuple):
        return tuple(_for_tile(name, part, rows, across_tokens) for part in value)
    return value.narrow(TOKEN_AXES[name], rows.start, rows.stop - rows.start)
