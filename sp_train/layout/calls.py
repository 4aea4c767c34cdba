"""From key ranges to the few kernel calls that compute exactly those scores."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from sp_train.layout.mask import Mask
from sp_train.layout.ranges import Ranges, is_sorted
from sp_train.layout.rows import Rows
from sp_train.layout.segments import Segments


@dataclass(frozen=True)
class KernelCall:
    queries: Rows
    keys: Rows
    segments: Segments
    merges: bool = False  # whether an earlier call on the same buffer of keys may have some of these queries


class _Segment(NamedTuple):
    """A rectangle of scores, less the corners that a window cuts off."""

    queries: list[tuple[int, int]]  # runs of rows
    k_start: int
    k_end: int
    window: tuple[int | None, int | None]


def kernel_calls(mask: Mask | Ranges, queries: Tensor, keys: Tensor) -> tuple[KernelCall, ...]:
    """The calls for a buffer of queries against a buffer of keys, given each row's position in the whole sequence.

    A query is in at most one call for each term of the mask, and in none if it sees none of these keys.
    """
    (queries, q_order), (keys, k_order) = _in_order(queries), _in_order(keys)
    return _calls([_segments(term.among(keys)) for term in Mask.of(mask)[queries].terms], q_order, k_order)


def single_query_calls(mask: Mask | Ranges, keys: Tensor) -> tuple[KernelCall, ...]:
    """As `kernel_calls` for all of the mask's few queries, with less work on the host."""
    keys, k_order = _in_order(keys)
    terms = []
    for term in Mask.of(mask).terms:
        among = term.among(keys)
        readers: dict[tuple[int, int], list[tuple[int, int]]] = {}
        for query, (lo, hi) in enumerate(zip(among.lo.tolist(), among.hi.tolist(), strict=True)):
            if lo < hi:
                readers.setdefault((lo, hi), []).append((query, query + 1))
        terms.append([_Segment(runs, lo, hi, (None, None)) for (lo, hi), runs in readers.items()])
    return _calls(terms, None, k_order)


def _in_order(positions: Tensor) -> tuple[Tensor, Tensor | None]:
    """The positions sorted, and the rows that they came from, unless those are the same."""
    if is_sorted(positions):
        return positions.contiguous(), None
    values, order = positions.sort(stable=True)
    return values, order


def _calls(terms: list[list[_Segment]], q_order: Tensor | None, k_order: Tensor | None) -> tuple[KernelCall, ...]:
    calls: list[KernelCall] = []
    for segments in terms:
        merges = bool(calls)
        for parts in _batches(segments):
            cu_q = accumulate((sum(end - start for start, end in part.queries) for part in parts), initial=0)
            cu_k = accumulate((part.k_end - part.k_start for part in parts), initial=0)
            queries = _rows([run for part in parts for run in part.queries], q_order)
            keys = _rows([(part.k_start, part.k_end) for part in parts], k_order)
            calls.append(KernelCall(queries, keys, Segments(tuple(cu_q), tuple(cu_k), *parts[0].window), merges))
    return tuple(calls)


def _rows(runs: list[tuple[int, int]], order: Tensor | None) -> Rows:
    if all(end == start for (_, end), (start, _) in pairwise(runs)):
        start, end = runs[0][0], runs[-1][1]
        return Rows(range(start, end) if order is None else order[start:end])
    index = Ranges(*torch.tensor(runs).unbind(1)).flatten()
    return Rows(index if order is None else order[index])


def _batches(parts: list[_Segment]) -> list[list[_Segment]]:
    """Segments share a call if they share a window but no key, so no call copies a key twice."""
    by_window: dict[tuple[int | None, int | None], list[list[_Segment]]] = {}
    for part in sorted(parts, key=lambda part: part.k_start):
        batches = by_window.setdefault(part.window, [])
        batch = next((batch for batch in batches if batch[-1].k_end <= part.k_start), None)
        if batch is None:
            batches.append([part])
        else:
            batch.append(part)
    return [batch for batches in by_window.values() for batch in batches]


def _segments(mask: Ranges) -> list[_Segment]:
    if not bool((mask.hi > mask.lo).any()):
        return []
    first = torch.tensor(_segment_starts(mask))
    last = torch.cat([first[1:], torch.tensor([len(mask)])]) - 1
    corners = torch.stack([first, last, mask.lo[first], mask.hi[first], mask.lo[last], mask.hi[last]], dim=1)
    parts = []
    unmasked: dict[tuple[int, int], list[tuple[int, int]]] = {}  # queries that see the same keys, wherever they lie
    for top, bottom, top_lo, top_hi, bottom_lo, bottom_hi in corners.tolist():
        if top_lo == top_hi:
            continue
        left = bottom_hi - 1 - bottom_lo if bottom_lo > top_lo else None
        right = (bottom - top) - (bottom_hi - top_hi) if bottom_hi > top_hi else None
        if left is None and right is None:
            unmasked.setdefault((top_lo, top_hi), []).append((top, bottom + 1))
        else:
            parts.append(_Segment([(top, bottom + 1)], top_lo, bottom_hi, (left, right)))

    # A lone query on a lone key is right under any window, and any lone query is causal. So they join a larger call.
    usual = parts[0].window if parts else (None, 0)
    for (k_start, k_end), runs in unmasked.items():
        lone = runs[-1][1] - runs[0][0] == 1
        window = (None, None) if not lone else usual if k_end - k_start == 1 else (None, 0)
        parts.append(_Segment(runs, k_start, k_end, window))
    return parts


def _segment_starts(mask: Ranges) -> list[int]:
    """Down a segment, `lo` rests and then steps by one, while `hi` steps by one and then rests."""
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
