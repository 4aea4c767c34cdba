"""How a processor lays a batch's images or videos out in its tensors, and so how to cut them apart and join some again.

A *unit* is what one row of the processor's tables describes: an image, a tile or a video. A unit is one piece, or one
piece for each run of its frames. A piece's tensors are those that the processor would make for it alone.

The tested families declare their layouts in families/vision.py. For any other, verify/media_layouts.py finds them.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sp_train.batch.media import Outline, Piece, concatenate, holds_pixels
from sp_train.errors import SequenceParallelError

Inputs = Mapping[str, Any]
ADVICE = "Pass them as the processor made them."


class Axis(NamedTuple):
    """How the units follow each other in one of the processor's tensors."""

    key: str
    dim: int = 0
    # A unit is 1 long, or as long as its row of this table says: `scale` x a sum of products of the row's columns.
    table: str | None = None
    terms: tuple[tuple[int, ...], ...] = ()
    scale: int = 1
    time_dim: int | None = None  # along which a unit's frames follow each other. With None, all share the whole.
    indexes: bool = False  # whether its values are indices that count on from frame to frame
    optional: bool = False  # whether a batch may lack it

    def lengths(self, tensors: Mapping[str, Tensor]) -> list[int]:
        if self.table is None:
            return [1] * tensors[self.key].shape[self.dim]
        rows = tensors[self.table].reshape(len(tensors[self.table]), -1).tolist()
        return [self.scale * sum(math.prod(row[column] for column in term) for term in self.terms) for row in rows]


class Frozen(NamedTuple):
    """A small tensor as a hashable value."""

    key: str
    shape: tuple[int, ...]
    dtype: str
    data: bytes
    is_list: bool  # whether the model was handed a list

    @classmethod
    def of(cls, key: str, tensor: Tensor, is_list: bool) -> "Frozen":
        array = tensor.numpy()
        return cls(key, array.shape, array.dtype.str, array.tobytes(), is_list)

    def thawed(self) -> Tensor:
        return torch.from_numpy(np.frombuffer(self.data, self.dtype).reshape(self.shape).copy())


class Detail(NamedTuple):
    tables: tuple[Frozen, ...]
    dropped: int = 0  # features at its end that belong only to the last piece of a video


def by_values(outline: Outline) -> int:
    return outline.cost


def by_area(outline: Outline) -> int:
    """The height and the width are the last two columns of its first table."""
    return int(outline.detail.tables[0].thawed().flatten()[-2:].prod())


def by_placed_patches(outline: Outline) -> int:
    """Its first table has each patch's place, and -1 for padding."""
    return int((outline.detail.tables[0].thawed() >= 0).any(-1).sum())


@dataclass(frozen=True)
class MediaLayout:
    modality: str
    axes: tuple[Axis, ...]  # the first is that of the pixels
    ndim: int  # of the pixels
    clock: str | None = None  # the table whose first column counts a unit's frames, if the pixels' shape does not
    run: int = 1  # frames in a piece, where the tower pools across that many
    padded: bool = False  # whether a piece of zeros is padding
    closing: int = 0  # features that the model adds at the end of each video
    kept: str | None = None  # the key of a mask by which the model drops some of the features
    weight: Callable[[Outline], int] | None = None  # in proportion to a piece's features

    @property
    def pixel_key(self) -> str:
        return self.axes[0].key

    def cut(self, inputs: Inputs) -> list[Piece]:
        """The pieces in the order of their tokens. They are views of the pixels."""
        if inputs.get(self.pixel_key) is None:
            return []
        lists = {axis.key for axis in self.axes if isinstance(inputs.get(axis.key), list | tuple)}
        pieces, known = [], dict[Detail, Detail]()
        for unit in self._units(inputs):
            runs = list(self._runs(unit))
            for number, tensors in enumerate(runs, 1):
                pixels = tensors.pop(self.pixel_key)
                if self.padded and not pixels.is_meta and not pixels.any():
                    continue
                tables = tuple(Frozen.of(key, x, key in lists) for key, x in tensors.items() if not holds_pixels(key))
                detail = Detail(tables, self.closing if number < len(runs) else 0)
                beside = {key: tensor for key, tensor in tensors.items() if holds_pixels(key) and tensor.numel()}
                pieces.append(Piece(self.modality, pixels, known.setdefault(detail, detail), beside))
        return pieces

    def join(self, pieces: Sequence[Piece], merges: bool = True) -> tuple[list[Any], list[int]]:
        """A value or None for each axis, and how many pieces each unit has.

        With `merges`, neighbours of one shape become one unit if they can, since towers find positions unit by unit.
        """
        merges &= self.clock is not None and not self.closing and not any(axis.indexes for axis in self.axes)
        groups = [list(run) for _, run in groupby(pieces, lambda piece: piece.detail)] if merges else []
        found: dict[str, list[Tensor]] = {axis.key: [] for axis in self.axes}
        timed = {axis.key for axis in self.axes if axis.time_dim is not None}
        for group in groups or ([piece] for piece in pieces):
            for piece in group:
                for key, tensor in {self.pixel_key: piece.pixels, **piece.beside}.items():
                    found[key].append(tensor)
            for table in group[0].detail.tables:
                tensor = table.thawed()
                if table.key == self.clock:
                    tensor[:, 0] *= len(group)
                found[table.key] += [tensor] * (len(group) if table.key in timed else 1)

        lists = {table.key for table in pieces[0].detail.tables if table.is_list}
        values: list[Any] = []
        for axis in self.axes:
            joined = concatenate(axis.key, found[axis.key], axis.dim) if found[axis.key] else None
            if joined is not None and axis.key in lists:
                values.append(joined.tolist())
            else:
                values.append(joined if joined is None else joined.to(pieces[0].pixels.device, non_blocking=True))
        return values, [len(group) for group in groups] or [1] * len(pieces)

    def lengths(self, outlines: Sequence[Outline], tokens: int) -> list[int] | None:
        """How many features each piece will give, `tokens` in all. None if only the tower can tell."""
        closings = [self.closing - outline.detail.dropped for outline in outlines]
        alike = {(outline.shape, outline.detail.tables, outline.beside) for outline in outlines}
        if self.weight is None and len(alike) > 1:
            return None
        known = {outline: self.weight(outline) if self.weight else 1 for outline in set(outlines)}
        weights, rest = [known[outline] for outline in outlines], tokens - sum(closings)
        total = sum(weights) or 1
        return [rest * weight // total + closing for weight, closing in zip(weights, closings, strict=True)]

    def _units(self, inputs: Inputs) -> Iterator[dict[str, Tensor]]:
        pixels = inputs[self.pixel_key]
        if not isinstance(pixels, Tensor) or pixels.ndim != self.ndim:
            raise SequenceParallelError(
                f"{self.pixel_key} must be a tensor of {self.ndim} dimensions, as the processor makes it, not "
                f"{getattr(pixels, 'shape', type(pixels).__name__)}."
            )
        axes = [axis for axis in self.axes if inputs.get(axis.key) is not None]
        if missing := [axis.key for axis in self.axes if axis not in axes and not axis.optional]:
            raise SequenceParallelError(f"{self.pixel_key} needs {missing[0]} beside it. {ADVICE}")
        tensors = {axis.key: torch.as_tensor(inputs[axis.key]) for axis in axes}
        tensors = {key: tensor if holds_pixels(key) else tensor.cpu() for key, tensor in tensors.items()}
        parts: dict[str, Sequence[Tensor]] = {}
        for axis in axes:
            shape = tuple(tensors[axis.key].shape)
            if sum(lengths := axis.lengths(tensors)) != shape[axis.dim]:
                raise SequenceParallelError(
                    f"{axis.key} has shape {shape}, but {axis.table} describes {sum(lengths)} entries in its "
                    f"dimension {axis.dim}. {ADVICE}"
                )
            parts[axis.key] = tensors[axis.key].split(lengths, axis.dim)
            if len(lengths) != len(parts[self.pixel_key]):
                raise SequenceParallelError(
                    f"{self.pixel_key} has shape {tuple(pixels.shape)} and {axis.key} {shape}, but they must describe "
                    f"the same {self.modality}s. {ADVICE}"
                )
        return (dict(zip(parts, unit, strict=True)) for unit in zip(*parts.values(), strict=True))

    def _runs(self, unit: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
        time_dim = self.axes[0].time_dim
        if time_dim is None:
            yield unit
            return
        frames = int(unit[self.clock][0, 0]) if self.clock else unit[self.pixel_key].shape[time_dim]
        count = frames // self.run
        timed = [axis for axis in self.axes if axis.time_dim is not None and axis.key in unit]
        if not count or frames % self.run or any(unit[axis.key].shape[axis.time_dim or 0] % count for axis in timed):
            yield unit
            return
        if self.clock:
            unit = unit | {self.clock: unit[self.clock].index_fill(1, torch.tensor(0, device="cpu"), self.run)}
        parts = {axis: unit[axis.key].chunk(count, axis.time_dim or 0) for axis in timed}
        for number in range(count):
            yield unit | {axis.key: _from_zero(x[number]) if axis.indexes else x[number] for axis, x in parts.items()}


def _from_zero(indices: Tensor) -> Tensor:
    """Negative ones are padding."""
    return torch.where(indices < 0, indices, indices - indices[indices >= 0].min())


def patch_grids(modality: str, key: str) -> MediaLayout:
    """Flat patches with a (time, height, width) grid for each unit. The tower attends within one step of time."""
    grids = f"{modality}_grid_thw"
    axes = Axis(key, table=grids, terms=((0, 1, 2),), time_dim=0), Axis(grids)
    return MediaLayout(modality, axes, ndim=2, clock=grids, weight=by_values)
