"""A stand-in for an indexer's keys, which notes what the model's own code does to them, and computes nothing.

Every indexer of transformers scores a key by `sum over heads of weight * relu(q . k)`, with positive factors here and
there that change no ranking. Run as written, that stores a number for each head, query and key. The stand-in yields
q, k and the weights, for a kernel that does not. Any other formula is refused.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from sp_train.errors import UnsupportedModelError

_SAME_VALUES = ("float", "transpose", "unsqueeze", "squeeze")


@dataclass(frozen=True)
class LazyScores:
    indexer: nn.Module
    keys: Tensor  # [1, keys, dim]
    queries: Tensor | None = None  # [1, queries, heads, dim], once they are multiplied
    rectified: bool = False
    weights: Tensor | None = None  # [1, queries, heads], once the heads are summed

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: object, args: tuple, kwargs: object = None) -> Any:
        *others, lazy = args
        if not isinstance(lazy, cls):
            next(x for x in args if isinstance(x, cls)).refuse(function.__name__)
        return getattr(lazy, function.__name__)(*others)

    def matmul(self, left: Tensor) -> "LazyScores":
        """`torch.matmul(left, self)`: first with the queries, and then with the heads' weights."""
        if self.queries is None and left.ndim == 4 and left.shape[3] == self.keys.shape[2]:
            return replace(self, queries=left)
        if self.rectified and self.weights is None and left.ndim == 4 and left.shape[2] == 1:
            return replace(self, weights=left[:, :, 0])
        self.refuse("matmul")

    def relu(self) -> "LazyScores":
        if self.queries is None or self.weights is not None:
            self.refuse("relu")
        return replace(self, rectified=True)

    def sum(self, dim: int) -> "LazyScores":
        if self.queries is None or not self.rectified or self.weights is not None or dim not in (2, -2):
            self.refuse("sum")
        return replace(self, weights=self.queries.new_ones(self.queries.shape[:3]))

    def __mul__(self, factor: object) -> "LazyScores":
        if not isinstance(factor, int | float) or factor <= 0:
            self.refuse("a factor that is no positive number")
        return self

    __rmul__ = __truediv__ = __mul__

    def __getattr__(self, name: str) -> Callable[..., "LazyScores"]:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in _SAME_VALUES:
            self.refuse(name)
        return lambda *_: self

    def refuse(self, step: str) -> NoReturn:
        refuse_scoring(self.indexer, f"scores its keys with {step}")


def refuse_scoring(indexer: nn.Module, how: str) -> NoReturn:
    raise UnsupportedModelError(
        f"{type(indexer).__name__} {how}. Only a weighted sum of relu(q . k) over the heads can be sharded. Load the "
        "model with another attention name."
    )


def operands(indexer: nn.Module, scores: object) -> tuple[Tensor, Tensor, Tensor]:
    """q `[queries, heads, dim]`, k `[keys, dim]` and the weights `[queries, heads]` of finished `scores`.

    The model widens q and k to fp32 before it multiplies them. The kernels sum in fp32, so they take them narrow.
    """
    if not isinstance(scores, LazyScores) or scores.queries is None or scores.weights is None:
        refuse_scoring(indexer, "chooses by other scores than those of its cached keys")
    kind = scores.keys.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else scores.keys.dtype
    return scores.queries[0].to(dtype), scores.keys[0].to(dtype), scores.weights[0].float()
