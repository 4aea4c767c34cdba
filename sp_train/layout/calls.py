"""From key ranges to the few kernel calls that compute exactly those scores."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from sp_train.layout.ranges import Ranges
from sp_train.layout.rows import Rows
from sp_train.layout.segments import Segments


@dataclass(frozen=True)
class KernelCall:
    queries: Rows
    keys: Rows
    segments: Segments


class _Band(NamedTuple):
    """A rectangle of scores, less the corners that a window cuts off: one of a kernel's segments."""

    q_start: int
    q_end: int
    k_start: int
    k_end: int
    window: tuple[int | None, int | None]


def kernel_calls(mask: Ranges, queries: Tensor, keys: Tensor) -> tuple[KernelCall, ...]:
    """The calls for a buffer of queries against a buffer of keys, given each row's position in the whole sequence.

    A query is in at most one call, and in none if it sees none of these keys.
    """
    (queries, q_order), (keys, k_order) = _sorted(queries), _sorted(keys)
    batches: dict[tuple[int | None, int | None], list[list[_Band]]] = {}
    for band in _bands(mask[queries].among(keys)):
        # Bands share a call if they share a window but no key, so no call copies a key twice.
        candidates = batches.setdefault(band.window, [])
        batch = next((batch for batch in candidates if batch[-1].k_end <= band.k_start), None)
        if batch is None:
            candidates.append([band])
        else:
            batch.append(band)

    def call(bands: list[_Band]) -> KernelCall:
        q_start, q_end, k_start, k_end = torch.tensor([band[:4] for band in bands]).unbind(1)
        q, k = Ranges(q_start, q_end), Ranges(k_start, k_end)
        cu_q, cu_k = (tuple(accumulate(side.work.tolist(), initial=0)) for side in (q, k))
        return KernelCall(
            Rows(q_order[q.flatten()]), Rows(k_order[k.flatten()]), Segments(cu_q, cu_k, *bands[0].window)
        )

    return tuple(call(bands) for candidates in batches.values() for bands in candidates)


def _sorted(positions: Tensor) -> tuple[Tensor, Tensor]:
    if bool((positions.diff() >= 0).all()):
        return positions.contiguous(), torch.arange(len(positions))
    values, order = positions.sort(stable=True)
    return values, order


def _bands(mask: Ranges) -> Iterator[_Band]:
    if not len(mask):
        return
    first = torch.tensor(_band_starts(mask))
    last = torch.cat([first[1:], torch.tensor([len(mask)])]) - 1
    corners = torch.stack([first, last, mask.lo[first], mask.hi[first], mask.lo[last], mask.hi[last]], dim=1)
    for top, bottom, top_lo, top_hi, bottom_lo, bottom_hi in corners.tolist():
        if top_lo < top_hi:
            left = bottom_hi - 1 - bottom_lo if bottom_lo > top_lo else None
            # A lone query counts as causal, so that a one-token document joins its neighbours' call.
            right = (bottom - top) - (bottom_hi - top_hi) if bottom_hi > top_hi or top == bottom else None
            yield _Band(top, bottom + 1, top_lo, bottom_hi, (left, right))


def _band_starts(mask: Ranges) -> list[int]:
    """Down a band, `lo` rests and then steps by one, while `hi` steps by one and then rests. All else starts anew."""
    lo_step, hi_step, blind = mask.lo.diff(), mask.hi.diff(), mask.lo == mask.hi
    smooth = ((lo_step | hi_step) >> 1 == 0) & ~blind[1:] & ~blind[:-1]
    slopes = torch.where(smooth, 2 * lo_step + hi_step, -1).masked_fill(blind[1:] & blind[:-1], 0)
    # After a one-token document, the next one's first row belongs with its own rest, and not with that token.
    slopes[:-1].masked_fill_((slopes[:-1] == 3) & (slopes[1:] == 1), -1)
    runs, lengths = slopes.unique_consecutive(return_counts=True)

    starts, row, lo_slope, hi_slope = [0], 1, 0, 1
    for run, length in zip(runs.tolist(), lengths.tolist(), strict=True):
        if run < 0:
            starts.extend(range(row, row + length))
            lo_slope, hi_slope = 0, 1
        else:
            breaks = run // 2 < lo_slope or run % 2 > hi_slope
            if breaks:
                starts.append(row)
            lo_slope, hi_slope = (0, 1) if breaks and length == 1 else divmod(run, 2)
        row += length
    return starts
