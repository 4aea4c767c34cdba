"""Which rank encodes which of a batch's images, frames and audio. The data loader and the model divide them alike.

Here, and wherever media are divided, the frames of an audio clip's spectrogram count as its pixels.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from sp_train.layout.assignment import assign

MODALITIES = ("image", "video", "audio")  # in the order of a batch's pieces
FEATURES = "mm_encoder_outputs"  # the argument by which a model takes ready features
EVERY_RANK = -1  # the holder of a piece that the ranks encode together
RENAMED = {"pixel_values_images": "pixel_values"}  # what Video-LLaVA's processor still gives, and its model renames
_SAMPLED = 64  # values of a piece, which tell most pieces apart

Shape = tuple[int, ...]


def holds_pixels(key: str) -> bool:
    """Whether this entry of a batch is as large as its media. The others, such as grids, only describe them."""
    return "pixel_" in key or key.endswith(("image_patches", "input_features", "input_values", "padding_mask"))


def has_media(inputs: Mapping[str, Any]) -> bool:
    """As pixels, or as features that a tower has made already."""
    return any(value is not None and (holds_pixels(key) or key == FEATURES) for key, value in inputs.items())


class Outline(NamedTuple):
    """Everything about a piece but its pixels."""

    modality: str
    shape: Shape
    detail: Any = None  # hashable: what else its encoder needs, such as its grid
    beside: tuple[tuple[str, Shape, torch.dtype], ...] = ()

    @property
    def cost(self) -> int:
        """In proportion to its patches."""
        return math.prod(self.shape) + sum(math.prod(shape) for _, shape, kind in self.beside if kind.is_floating_point)

    def blank(self) -> "Piece":
        """A piece of this outline whose pixels are all 1."""
        beside = {key: torch.ones(shape, dtype=kind) for key, shape, kind in self.beside}
        return Piece(self.modality, torch.ones(self.shape), self.detail, beside)


@dataclass(frozen=True)
class Piece:
    """An image, a tile, a run of frames or a stretch of audio, whose features depend on no other piece."""

    modality: str
    pixels: Tensor
    detail: Any = None
    beside: Mapping[str, Tensor] = field(default_factory=dict)  # its other large tensors, such as a mask, by their keys
    start: int = 0  # of audio, its first frame in the clip

    @property
    def outline(self) -> Outline:
        beside = tuple((key, tuple(tensor.shape), tensor.dtype) for key, tensor in self.beside.items())
        return Outline(self.modality, tuple(self.pixels.shape), self.detail, beside)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Piece":
        return replace(self, pixels=function(self.pixels), beside={k: function(x) for k, x in self.beside.items()})


@dataclass(frozen=True)
class Division:
    """For each of a batch's pieces, by `MODALITIES` and then in the order of their tokens. Every rank knows it."""

    outlines: Sequence[Outline]
    originals: Sequence[int]  # the first piece that is equal to it. Only those are encoded.
    holders: Sequence[int]  # the rank that has its pixels, or `EVERY_RANK`

    @property
    def has_repeats(self) -> bool:
        return any(original != index for index, original in enumerate(self.originals))

    def encoded_by(self, rank: int) -> list[int]:
        held = (index for index, holder in enumerate(self.holders) if holder in (rank, EVERY_RANK))
        return [index for index in held if self.originals[index] == index]


class PixelShare:
    """One rank's part of a batch's pixels. A parallelized model takes it under each of its `keys`, for their tensors.

    It is no dataclass, since FSDP would look inside one and move all the pixels to the device.
    """

    def __init__(self, division: Division, pieces: Mapping[int, Piece], keys: Iterable[str] = ()) -> None:
        """`pieces` are those that this rank encodes, by their index."""
        self.division, self.pieces, self.keys = division, pieces, frozenset(keys)

    def with_repeats_apart(self) -> "PixelShare":
        """Equal pieces are encoded one by one, by the rank that has their pixels."""
        originals = self.division.originals
        pieces = {index: self.pieces[first] for index, first in enumerate(originals) if first in self.pieces}
        return PixelShare(replace(self.division, originals=range(len(originals))), pieces)


def divide(
    outlines: Sequence[Outline],
    ranks: int,
    identities: Sequence[Hashable] | None = None,
    together: Callable[[Outline, float], bool] = lambda outline, fair_share: False,
) -> Division:
    """Balances the pieces by cost, audio apart from the rest, since it has a tower of its own.

    Those with equal `identities` count once. `together` picks the pieces that go to every rank.
    """
    first: dict[Hashable, int] = {}
    originals = [first.setdefault(identity, index) for index, identity in enumerate(identities or range(len(outlines)))]
    holders: dict[int, int] = {}
    for audio in (False, True):
        distinct = [index for index in first.values() if (outlines[index].modality == "audio") == audio]
        fair_share = sum(outlines[index].cost for index in distinct) / ranks
        holders |= {index: EVERY_RANK for index in distinct if together(outlines[index], fair_share)}
        distinct = [index for index in distinct if index not in holders]
        costs = [outlines[index].cost for index in distinct]
        # Pieces of one cost can change places. So each rank gets a run of a video's frames, and decodes it in one seek.
        by_cost = sorted(range(len(distinct)), key=costs.__getitem__)
        in_turn = sorted(zip(costs, assign(costs, ranks), strict=True))
        holders |= {distinct[at]: rank for at, (_, rank) in zip(by_cost, in_turn, strict=True)}
    return Division(outlines, originals, [holders[original] for original in originals])


def concatenate(key: str, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Pads the other dimensions as processors do: the places of patches by -1, and all else by 0."""
    shape = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]
    padded = []
    for tensor in tensors:
        gaps = [0 if axis == dim else shape[axis] - size for axis, size in enumerate(tensor.shape)]
        widths = [width for gap in reversed(gaps) for width in (0, gap)]
        padded.append(pad(tensor, widths, value=-int(key.endswith("position_ids"))) if any(gaps) else tensor)
    return torch.cat(padded, dim)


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
    beside = (torch.equal(tensor, other.beside[key]) for key, tensor in one.beside.items())
    return torch.equal(one.pixels, other.pixels) and all(beside)


class DividedPixels:
    """Stands for a pixel tensor in the batches of a user's Trainer. A parallelized model takes its `share`.

    Other code can use it as a tensor, if all ranks of the group do: the whole is then gathered first. It is no subclass
    of Tensor, since the engines would gather it just by looking through a call's arguments.
    """

    def __init__(self, share: PixelShare, like: Tensor, gather: Callable[[], Tensor]) -> None:
        """`like` has the whole's shape, on the meta device."""
        self.share, self.gather = share, gather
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


def share_among(pixels: Mapping[str, Any], unread: Collection[str] = ()) -> PixelShare | None:
    """The share that stands for a batch's pixels, unless some that are read have been replaced or left out since."""
    shares = {key: getattr(value, "share", value) for key, value in pixels.items() if key not in unread}
    first = next(iter(shares.values()), None)
    if not isinstance(first, PixelShare) or first.keys.difference(unread) != shares.keys():
        return None
    return first if all(share is first for share in shares.values()) else None


def comes_from_our_reader(value: Any) -> bool:
    """Under divided reading no rank has made the whole tensor, so a stand-in has no shape."""
    return isinstance(value, PixelShare) or (isinstance(value, DividedPixels) and not len(value))


def gathered(value: Any) -> Any:
    """`value`, with whole tensors in place of divided ones."""
    if type(value) in (list, tuple):
        return type(value)(map(gathered, value))
    return value.gather() if isinstance(value, DividedPixels) else value


def _on_whole(method: str) -> Callable[..., Any]:
    return lambda pixels, *args, **kwargs: getattr(pixels.gather(), method)(*gathered(args), **kwargs)


for _name in ("getitem", "iter", "neg", "add", "radd", "sub", "rsub", "mul", "rmul", "truediv"):
    setattr(DividedPixels, f"__{_name}__", _on_whole(f"__{_name}__"))
