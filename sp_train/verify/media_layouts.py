"""Finds by trial where a model's media can be cut apart.

The shapes of a processor's tensors suggest a few layouts. One is taken only if the shrunken tower gives each of its
pieces the same features alone, and in other company, as in the whole batch.
"""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import combinations, islice, product
from typing import Any

import torch
from torch import Tensor

from sp_train.batch.media import Piece, holds_pixels
from sp_train.models.media.layout import Axis, MediaLayout, by_area, by_placed_patches, by_values
from sp_train.models.media.lockstep import best_dummy, tower_modules
from sp_train.models.media.towers import VisionTower, WholeBatch, feature_parameters
from sp_train.verify.images import Pixels, setting

MOST_LAYOUTS = 40  # that are tried


def whole_batch(owner: Any, modality: str, given: Pixels) -> WholeBatch:
    """`owner` has the model's `get_..._features`. Some take a video's frames as images."""
    call = modality if hasattr(owner, f"get_{modality}_features") else "image"
    first, *named = feature_parameters(type(owner), call)
    main = first if first in given else next(filter(holds_pixels, given))
    return WholeBatch(modality, (main, *(key for key in named if holds_pixels(key) and key != main)), call, casts=True)


def find_tower(backbone: Any, modality: str, given: Pixels) -> VisionTower | None:
    """`given` holds several media of unequal sizes. None if no way is found to cut them."""
    whole = whole_batch(backbone, modality, given)
    parameters = inspect.signature(getattr(backbone, f"get_{whole.call}_features")).parameters
    named = [name for name in feature_parameters(type(backbone), whole.call)[1:] if name != whole.keys[0]]
    if any(name not in given and "Tensor" in str(parameters[name].annotation) for name in named):
        return None  # a tensor that has not been seen cannot be cut
    tensors = {key: torch.as_tensor(given[key]) for key in (whole.keys[0], *named) if key in given}
    with torch.no_grad():
        (wanted,) = whole.encode(backbone, whole.pieces(backbone, given), given)
        for layout in islice(_layouts(modality, tensors, setting(backbone.config, "patch_size") or 1), MOST_LAYOUTS):
            with suppress(Exception):  # the tower does not take such pieces
                if tower := _proven(VisionTower((layout,), whole.call, casts=True), backbone, given, wanted):
                    return tower
    return None


def _proven(tower: VisionTower, backbone: Any, given: Pixels, wanted: Tensor) -> VisionTower | None:
    (layout,) = tower.layouts
    pieces = tower.pieces(backbone, given)
    units = layout.axes[0].lengths({key: torch.as_tensor(x) for key, x in given.items() if key in _keys(layout)})
    if len(pieces) < 2 or (layout.axes[0].time_dim is not None and len(pieces) <= len(units)):
        return None

    def run(some: Sequence[Piece]) -> tuple[Sequence[Tensor], tuple[int, ...]]:
        """Their features, and the modules that were called."""
        called: list[int] = []
        with ExitStack() as hooks:
            for module in tower_modules(backbone):
                hooks.enter_context(module.register_forward_pre_hook(lambda module, _: called.append(id(module))))
            return tower.encode(backbone, some, given), tuple(called)

    together, calls = run(pieces)
    if not _agree(together, wanted):
        return None
    alone = [run([piece]) for piece in pieces]
    if not _agree([features for (features,), _ in alone], wanted) or not _agree(run(pieces[::-1])[0][::-1], wanted):
        return None
    counts = [len(features) for (features,), _ in alone]
    if counts != list(map(len, together)):
        return None

    # Engines need every rank to call the same modules. Dummy pieces can make up for a loop or a branch in the tower.
    dummy = best_dummy(piece.outline for piece in pieces)
    assert dummy is not None
    run([dummy.blank()])
    tower = replace(tower, irregular=any(own != calls for _, own in alone))
    if tower.irregular and len({run([piece, dummy.blank()])[1] for piece in pieces}) > 1:
        return None
    return replace(tower, layouts=(_with_weight(layout, pieces, counts),))


def _keys(layout: MediaLayout) -> list[str]:
    return [axis.key for axis in layout.axes]


def _agree(features: Sequence[Tensor], wanted: Tensor) -> bool:
    got = torch.cat(list(features))
    return got.shape == wanted.shape and bool((got - wanted).abs().max() <= 1e-4 * wanted.abs().max())


def _with_weight(layout: MediaLayout, pieces: list[Piece], counts: list[int]) -> MediaLayout:
    """Only unequal counts can show what they are in proportion to."""
    for weight in (by_values, by_area, by_placed_patches) if len(set(counts)) > 1 else ():
        with suppress(IndexError):  # it has no table
            if replace(layout, weight=weight).lengths([piece.outline for piece in pieces], sum(counts)) == counts:
                return replace(layout, weight=weight)
    return layout


def _layouts(modality: str, tensors: dict[str, Tensor], patch: int) -> Iterator[MediaLayout]:
    """Those that fit the shapes, from the finest cut on."""
    pixels = next(iter(tensors.values()))
    tables = {key: x for key, x in tensors.items() if not holds_pixels(key) and x.ndim in (1, 2) and x[0].numel() <= 4}
    for units in sorted({len(table) for table in tables.values()} | {len(pixels)}, reverse=True):
        own = {key: table for key, table in tables.items() if len(table) == units}
        for axes in product(*(_axes(key, tensors, own, units, patch) for key in tensors)):
            layout = MediaLayout(modality, axes, pixels.ndim)
            yield from _cut_in_time(layout, tensors)
            yield layout


def _axes(key: str, tensors: dict[str, Tensor], tables: dict[str, Tensor], units: int, patch: int) -> list[Axis]:
    """The ways in which this tensor could hold so many units."""
    if key in tables:
        return [Axis(key)]
    shape, optional = tensors[key].shape, holds_pixels(key) and key != next(iter(tensors))
    axes = [Axis(key, optional=optional)] if shape[0] == units else []
    for scale, (name, table) in product(dict.fromkeys((1, patch)), tables.items()):
        columns = range(table[0].numel())
        products = [(term,) for count in reversed(columns) for term in combinations(columns, count + 1)]
        for terms in [*products, ((0, 1), (2, 3))] if len(columns) == 4 else products:
            axis = Axis(key, 0, name, terms, scale, optional=optional)
            axes += [axis._replace(dim=dim) for dim, size in enumerate(shape) if size == sum(axis.lengths(tensors))]
    return axes[:3]


def _cut_in_time(layout: MediaLayout, tensors: dict[str, Tensor]) -> Iterator[MediaLayout]:
    """A unit's frames are counted by the first column of its table, or lie along the second dimension, as tiles do."""
    main, shape = layout.axes[0], tensors[layout.pixel_key].shape
    if main.table and tensors[main.table].ndim == 2 and layout.modality == "video":
        timed = [axis._replace(time_dim=axis.dim) if axis.table == main.table else axis for axis in layout.axes]
        rebased = [axis._replace(indexes=axis.table is not None and "pooling" in axis.key) for axis in timed]
        for run, axes in product((1, 2, 4), dict.fromkeys((tuple(rebased), tuple(timed)))):
            yield replace(layout, axes=axes, clock=main.table, run=run)
    elif not main.table and len(shape) == 5:
        axes = tuple(x._replace(time_dim=1) if tensors[x.key].shape[:2] == shape[:2] else x for x in layout.axes)
        for changes in ({}, {"padded": True}, {"closing": 1}, {"run": 2}, {"run": 4}):
            yield replace(layout, axes=axes, **changes)  # type: ignore[arg-type]
