"""What the masks of a prefill chunk and of a decoding step have in common."""

from typing import Generic, TypeVar

from torch import Tensor

from sp_train.errors import UnsupportedModelError
from sp_train.kernels import Scores
from sp_train.layout.mask import Mask
from sp_train.layout.ranges import Ranges
from sp_train.models.context import CachedMask, ForwardContext
from sp_train.models.generation.cache import ShardedCache
from sp_train.models.generation.index import CacheIndex

P = TypeVar("P")


class KeyNumberMask(CachedMask, Generic[P]):
    """`mask` is in key numbers. It serves one kind of layer, and the first that uses it shows which."""

    def __init__(self, context: ForwardContext, cache: ShardedCache, mask: Mask | Ranges) -> None:
        super().__init__(context, None)
        self.cache, self.mask = cache, mask
        self._bound: tuple[CacheIndex, P] | None = None

    def plan_for(self, index: CacheIndex) -> P:
        raise NotImplementedError

    def run(self, query: Tensor, k: Tensor, v: Tensor, plan: P, scores: Scores, sinks: Tensor | None) -> Tensor:
        raise NotImplementedError

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scores: Scores, sinks: Tensor | None) -> Tensor:
        if self._bound is None and (latest := self.cache.state.latest):
            self._bound = latest, self.plan_for(latest)
        if self._bound is None or (key.shape[0], key.shape[2]) != (1, max(len(self._bound[0].own), 1)):
            raise UnsupportedModelError(
                "The model attends to other keys than its cache returns, so the cache cannot be sharded. Generate "
                "with use_cache=False, or load the model with another attention name."
            )
        index, plan = self._bound
        k, v = (states[0].transpose(0, 1)[: len(index.own)] for states in (key, value))
        return self.run(query, k, v, plan, scores, sinks)
