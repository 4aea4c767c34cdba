"""How a mixer or an indexer finds its place in a prompt that runs in chunks."""

from dataclasses import dataclass
from typing import Any, TypeVar, cast

from torch import nn

from sp_train.batch.order import TokenOrder
from sp_train.batch.paths import Padding, Paths
from sp_train.models.context import ForwardContext, Prefill


@dataclass
class Carried:
    done: int = 0  # how many of the prompt's positions the module has run


C = TypeVar("C", bound=Carried)


def carried_through(
    module: nn.Module, context: ForwardContext, padding: Padding, kind: type[C]
) -> tuple[TokenOrder, C]:
    """This forward's tokens, and what the module has carried over from the chunks before. Call it once a forward."""
    partition, mode = context.partition, context.mode
    if not isinstance(mode, Prefill):
        return TokenOrder.of(partition, padding), kind()
    carried = cast(dict[object, Any], mode.carried)  # a state for each module, and the whole prompt's `Paths`
    state: C = carried.setdefault(module, kind())
    order = TokenOrder.of(partition, padding, carried[Paths], state.done)
    state.done += sum(partition.placement.counts)
    return order, state
