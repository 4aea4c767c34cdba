"""One forward call of a parallelized model, and the object that carries it through the layers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from sp_train.batch.partition import Partition
from sp_train.kernels import Scores
from sp_train.layout.placement import Placement
from sp_train.layout.plan import Plan
from sp_train.settings import Settings
from sp_train.strategies.function import SavedAttention


@dataclass
class ForwardContext:
    owner: object  # the model's Sharding
    partition: Partition
    settings: Settings
    # Set by the output head: the backbone then returns only these tokens' states, instead of all tokens' on all ranks.
    wanted: Placement | None = None
    last_columns: int = 0  # if not 0, the caller reads only so many of each row's last states, and no more are gathered
    # Set by generation: `(mask function, first cached column, device)` -> the mask of a call that has a cache.
    cached_mask: Callable[..., "CachedMask"] | None = None
    decoding: bool = False  # whether every rank runs the same few tokens, so that only attention is sharded
    entered: bool = False  # whether the backbone is running
    lean: bool = False  # whether it was handed this rank's tokens only
    # To carry recurrent layers' states from call to call, as generation does: the same dict each time, at first empty.
    states: dict[Any, Any] | None = None
    scratch: dict[Any, Any] = field(default_factory=dict)  # for hooks; emptied when the forward ends


# Hooks find the call here, during the forward only. What recomputation needs travels in a ShardedMask.
_active: ContextVar[ForwardContext | None] = ContextVar("sp_train_call", default=None)


def active_context() -> ForwardContext | None:
    return _active.get()


@contextmanager
def activate(context: ForwardContext) -> Iterator[ForwardContext]:
    token = _active.set(context)
    try:
        yield context
    finally:
        _active.reset(token)
        context.scratch.clear()


class ShardedMask:
    """What the layers are handed in place of a mask tensor. A checkpoint keeps it with the layer's other arguments.

    It is no tensor on purpose: a model that computes with its mask must fail, and not carry on with a wrong one.
    """

    ndim = 4  # transformers leaves a 4D mask alone

    def __init__(
        self, context: ForwardContext, plan: Plan | None, keep: bool = False, refusal: str | None = None
    ) -> None:
        self.context, self.plan, self.refusal = context, plan, refusal  # why it has no plan, for a layer that needs one
        self._kept: list[SavedAttention] | None = [] if keep else None
        self._replayed = 0

    @property
    def shape(self) -> torch.Size:
        batch, tokens = self.context.partition.unpadded.shape
        return torch.Size((batch, 1, tokens, tokens))

    def keeping(self) -> "ShardedMask":
        """A copy for one checkpointed run of one layer, which keeps that run's attention results."""
        return ShardedMask(self.context, self.plan, keep=True, refusal=self.refusal)

    def next_kept(self) -> SavedAttention | None:
        """A fresh store for each attention call of the forward, and the same ones again, in order, in recomputation."""
        if self._kept is None:
            return None
        if active_context() is self.context:
            self._kept.append(SavedAttention(offload=self.context.settings.offload_activations))
            return self._kept[-1]
        self._replayed += 1
        return self._kept[(self._replayed - 1) % len(self._kept)]


class CachedMask(ShardedMask):
    """The mask of a call whose keys come from a sharded cache. It runs the attention itself."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scores: Scores, sinks: Tensor | None) -> Tensor:
        raise NotImplementedError
