"""What one forward of a parallelized model knows, and the object that carries it through the layers.

A context never changes. forward.py makes a narrower one at each stage, and activates it for that stage alone.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from sp_train.batch.labels import LabelShares
from sp_train.batch.partition import Partition
from sp_train.kernels import Scores
from sp_train.layout.plan import Plan
from sp_train.memory.offload import HostStore, HostStores
from sp_train.models.sharding import Sharding
from sp_train.settings import Settings
from sp_train.strategies.function import SavedAttention

MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # (row, head, query, key) -> whether it is seen
MaskMaker = Callable[["ForwardContext", MaskFunction, int, torch.device], "CachedMask"]  # int: the first cached column
# (a function of all of this rank's rows, one tile's rows of its operands) -> that tile's rows of its result
AcrossTokens = Callable[[Callable[..., Tensor], Sequence[Tensor]], Tensor]


@dataclass(frozen=True)
class AllTokens:
    """The backbone returns `[batch, tokens, hidden]`, on every rank."""


@dataclass(frozen=True)
class LastColumns:
    """The caller reads only each row's last `count` states, so no more are gathered."""

    count: int


@dataclass(frozen=True)
class LabelledTokens:
    """The backbone returns the states of this rank's share of the labels, as one row."""

    shares: LabelShares
    local_routing: bool = False  # whether each rank also keeps its own router logits


@dataclass(frozen=True)
class Training:
    """Any forward without a cache, evaluation included."""


@dataclass(frozen=True)
class Prefill:
    """A chunk of a prompt, which attends to the cache so far."""

    make_mask: MaskMaker
    carried: dict[nn.Module, object]  # what a mixer or a tower hands from one chunk of the prompt to the next


@dataclass(frozen=True)
class Decoding:
    """Every rank runs the same few tokens, so that only attention is sharded."""

    make_mask: MaskMaker


@dataclass(frozen=True)
class LocalEmbedding:
    """Sharded before the embedding: the backbone was handed only this rank's tokens."""

    last_position: Tensor  # the whole batch's highest, for length-dependent rotary scaling


@dataclass(frozen=True)
class WholeEmbedding:
    """Sharded after the embedding: the backbone was handed the whole batch, and the layers take their part of it."""

    # This rank's part of each whole tensor that all layers are handed, such as a rotary table, by that tensor's id.
    taken: dict[int, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class ForwardContext:
    sharding: Sharding
    partition: Partition
    mode: Training | Prefill | Decoding = Training()
    output: AllTokens | LastColumns | LabelledTokens = AllTokens()
    embedding: LocalEmbedding | WholeEmbedding | None = None  # None outside the backbone
    tiled: bool = False  # whether whole layers run by tiles of tokens
    expert_tiles: int = 0  # how many tiles all ranks of the job run in each call of divided experts
    probing: bool = False  # whether the tokens are made up, to try a user's code
    keywords: frozenset[str] = frozenset()  # the names of the backbone's arguments
    host_stores: HostStores = field(default_factory=HostStores)  # of the offloaded layers, for prefetch in backward

    @property
    def settings(self) -> Settings:
        return self.sharding.settings


# Hooks find the context here, during the forward only. For recomputation it travels in a ShardedMask.
_active: ContextVar[ForwardContext | None] = ContextVar("sp_train_context", default=None)


def active_context() -> ForwardContext | None:
    return _active.get()


@contextmanager
def activate(context: ForwardContext) -> Iterator[None]:
    token = _active.set(context)
    try:
        yield
    finally:
        _active.reset(token)


class ShardedMask:
    """What the layers are handed in place of a mask tensor. A checkpoint keeps it with the layer's other arguments.

    It is no tensor on purpose: a model that computes with its mask must fail, and not carry on with a wrong one.
    """

    ndim = 4  # transformers leaves a 4D mask alone
    causal = False  # whether it is known to hide every later token, and there are some

    def __init__(self, context: ForwardContext, plan: Plan | None, refusal: str | None = None) -> None:
        self.context, self.plan = context, plan
        self.refusal = refusal  # why it has no plan, for a layer that needs one

    @property
    def shape(self) -> torch.Size:
        batch, tokens = self.context.partition.unpadded.shape
        return torch.Size((batch, 1, tokens, tokens))

    def next_saved(self) -> SavedAttention | None:
        return None


class KeepingMask(ShardedMask):
    """The mask of one checkpointed run of one layer. It saves that run's attention outputs."""

    def __init__(self, mask: ShardedMask, host: HostStore | None) -> None:
        super().__init__(mask.context, mask.plan, mask.refusal)
        self.causal, self._host, self._replayed = mask.causal, host, 0
        self._saved: list[SavedAttention] = []

    def next_saved(self) -> SavedAttention:
        """A fresh store for each attention call of the forward, and the same ones again, in order, in recomputation."""
        if active_context() is self.context:
            self._saved.append(SavedAttention(self._host))
            return self._saved[-1]
        self._replayed += 1
        return self._saved[(self._replayed - 1) % len(self._saved)]


class TileMask(ShardedMask):
    """The mask of one tile of a layer, which cannot attend alone. See tiled_layer.py."""

    def __init__(self, whole: ShardedMask, across_tokens: AcrossTokens) -> None:
        super().__init__(whole.context, None)
        self.whole, self.across_tokens = whole, across_tokens


class CachedMask(ShardedMask):
    """The mask of a forward whose keys come from a sharded cache. It runs the attention itself."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scores: Scores, sinks: Tensor | None) -> Tensor:
        raise NotImplementedError


def context_among(arguments: tuple[object, ...]) -> ForwardContext | None:
    """The context of a layer that was handed these arguments, in the forward or in its recomputation."""
    return next((value.context for value in arguments if isinstance(value, ShardedMask)), active_context())


def map_arguments(function: Callable[[Any], Any], args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    """Applies `function` to a layer's arguments, also inside tuples, lists, and dicts of masks or rotary tables."""

    def visit(value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(visit, value))
        if type(value) is dict and any(isinstance(item, tuple | ShardedMask) for item in value.values()):
            return {key: visit(item) for key, item in value.items()}
        return function(value)

    return visit(args), {name: visit(value) for name, value in kwargs.items()}
