"""Which rank encodes which of a batch's images, frames and audio. The data loader and the model divide them alike.

Here, and wherever media are divided, the frames of an audio clip's spectrogram count as its pixels.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sp_train.layout.assignment import assign

MODALITIES = ("image", "video", "audio")  # in the order of a batch's pieces
_SAMPLED = 64  # values of a piece, which tell most pieces apart


class Outline(NamedTuple):
    """All that there is to know of a piece but its pixels."""

    modality: str
    shape: tuple[int, ...]
    detail: Any = None  # hashable: what else its encoder needs, such as its grid

    @property
    def cost(self) -> int:
        """In proportion to its patches."""
        return math.prod(self.shape)


@dataclass(frozen=True)
class Piece:
    """An image, a tile, a group of frames or a stretch of audio, whose features depend on no other piece."""

    modality: str
    pixels: Tensor
    detail: Any = None
    mask: Tensor | None = None  # which pixels are no padding
    start: int = 0  # of audio, its first frame in the clip

    @property
    def outline(self) -> Outline:
        return Outline(self.modality, tuple(self.pixels.shape), self.detail)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Piece":
        return replace(self, pixels=function(self.pixels), mask=None if self.mask is None else function(self.mask))


@dataclass(frozen=True)
class Division:
    """For each of a batch's pieces, by `MODALITIES` and then in the order of their tokens. Every rank knows it."""

    outlines: Sequence[Outline]
    originals: Sequence[int]  # the first piece that is equal to it. Only those are encoded.
    holders: Sequence[int]  # the rank that has its pixels

    @property
    def has_repeats(self) -> bool:
        return any(original != index for index, original in enumerate(self.originals))

    def encoded_by(self, rank: int) -> list[int]:
        return [index for index, holder in enumerate(self.holders) if holder == rank and self.originals[index] == index]


@dataclass(frozen=True)
class PixelShare:
    """One rank's part of a batch's pixels."""

    division: Division
    pieces: Mapping[int, Piece]  # those that it encodes, by their index

    def with_repeats_apart(self) -> "PixelShare":
        """Equal pieces are encoded one by one, by the rank that has their pixels."""
        originals = self.division.originals
        pieces = {index: self.pieces[first] for index, first in enumerate(originals) if first in self.pieces}
        return PixelShare(replace(self.division, originals=range(len(originals))), pieces)


def divide(outlines: Sequence[Outline], ranks: int, identities: Sequence[Hashable] | None = None) -> Division:
    """Balances the pieces by cost, audio apart from the rest, since it has a tower of its own.

    Those with equal `identities` count once.
    """
    first: dict[Hashable, int] = {}
    originals = [first.setdefault(identity, index) for index, identity in enumerate(identities or range(len(outlines)))]
    holders: dict[int, int] = {}
    for audio in (False, True):
        distinct = [index for index in first.values() if (outlines[index].modality == "audio") == audio]
        costs = [outlines[index].cost for index in distinct]
        # Pieces of one cost can change places. So each rank gets a run of a video's frames, and decodes it in one seek.
        by_cost = sorted(range(len(distinct)), key=costs.__getitem__)
        in_turn = sorted(zip(costs, assign(costs, ranks), strict=True))
        holders |= {distinct[at]: rank for at, (_, rank) in zip(by_cost, in_turn, strict=True)}
    return Division(outlines, originals, [holders[original] for original in originals])


def content_identities(pieces: Sequence[Piece]) -> list[int]:
    """Numbers that are equal for two pieces only if all their values are. Few pieces are read whole unless they are."""
    identities = list(range(len(pieces)))
    alike: dict[Outline, list[int]] = defaultdict(list)
    for index, piece in enumerate(pieces):
        if not piece.pixels.requires_grad and 0 not in piece.pixels.stride():  # an expanded tensor is a placeholder
            alike[piece.outline].append(index)

    def split(groups: list[list[int]], digest: Callable[[Tensor], Tensor]) -> list[list[int]]:
        parts: dict[tuple[int, float], list[int]] = defaultdict(list)
        for number, group in enumerate(groups):
            digests = torch.stack([digest(pieces[index].pixels.flatten()) for index in group]).tolist()
            for index, value in zip(group, digests, strict=True):
                parts[number, value].append(index)
        return [part for part in parts.values() if len(part) > 1]

    groups = [group for group in alike.values() if len(group) > 1]
    groups = split(groups, lambda values: values[:: len(values) // _SAMPLED | 1].sum(dtype=torch.float32))
    for group in split(groups, lambda values: values.sum(dtype=torch.float32)):
        distinct: list[int] = []
        for index in group:
            identities[index] = next((other for other in distinct if _equal(pieces[other], pieces[index])), index)
            if identities[index] == index:
                distinct.append(index)
    return identities


def _equal(one: Piece, other: Piece) -> bool:
    same_mask = one.mask is None or other.mask is None or torch.equal(one.mask, other.mask)
    return same_mask and torch.equal(one.pixels, other.pixels)


class DividedPixels:
    """Stands in a batch for a pixel tensor that a data loader has divided. A parallelized model takes its `share`.

    Other code can use it as a tensor, if all ranks of the group do: the whole is then gathered first. It is no subclass
    of Tensor, since the engines would gather it just by looking through a call's arguments.
    """

    def __init__(self, share: PixelShare, keys: frozenset[str], like: Tensor, gather: Callable[[], Tensor]) -> None:
        """`keys` are all of the batch's that `share` stands for. `like` has the whole's shape, on the meta device."""
        self.share, self.divided_keys, self.gather = share, keys, gather
        self.shape, self.ndim, self.dtype, self.size, self.dim = like.shape, like.ndim, like.dtype, like.size, like.dim
        self.device, self.requires_grad = torch.device("cpu"), False

    def __len__(self) -> int:
        return self.shape[0]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return _on_whole(name).__get__(self) if callable(getattr(Tensor, name)) else getattr(self.gather(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*gathered(args), **{key: gathered(value) for key, value in (kwargs or {}).items()})


def share_among(pixels: Mapping[str, Any]) -> PixelShare | None:
    """The share that a batch's pixel tensors stand for, unless some have been replaced or left out since."""
    first = next(iter(pixels.values()), None)
    if not isinstance(first, DividedPixels) or first.divided_keys != pixels.keys():
        return None
    unchanged = all(isinstance(value, DividedPixels) and value.share is first.share for value in pixels.values())
    return first.share if unchanged else None


def gathered(value: Any) -> Any:
    """`value`, with whole tensors in place of divided ones."""
    if type(value) in (list, tuple):
        return type(value)(map(gathered, value))
    return value.gather() if isinstance(value, DividedPixels) else value


def _on_whole(method: str) -> Callable[..., Any]:
    return lambda pixels, *args, **kwargs: getattr(pixels.gather(), method)(*gathered(args), **kwargs)


for _name in ("getitem", "iter", "neg", "add", "radd", "sub", "rsub", "mul", "rmul", "truediv"):
    setattr(DividedPixels, f"__{_name}__", _on_whole(f"__{_name}__"))
