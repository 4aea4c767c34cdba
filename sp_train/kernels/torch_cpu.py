"""PyTorch's CPU flash kernel, on rectangles that cover the mask closely.

Its own causal mode is aligned top-left, and multiplies whole blocks of 512 keys across the diagonal: twice the needed
work on a short document. So every mask is cut into large unmasked rectangles, and thin masked ones along its edges.
The query heads of a KV head are folded into the queries, since the operator is fastest on many of those.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from sp_train.kernels.band import Band, bands, length
from sp_train.kernels.contract import Kernel, Scores
from sp_train.kernels.shapes import round_up, widen
from sp_train.layout.segments import Segments

EDGE_QUERIES = 128  # the height of a masked rectangle
CLEAR_KEYS = 256  # narrower unmasked rectangles are not worth a call and a merge of their own
PART_SIDE = 1024  # of a rectangle that is large enough to be fast, and small enough to stay in the cache

_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


class TorchCpu(Kernel):
    name = "torch_cpu"

    def refuses(self, q: Tensor, v: Tensor, scores: Scores) -> str | None:
        if q.device.type != "cpu":
            return f"needs CPU tensors, not {q.device.type}"
        if scores.softcap or scores.bias or scores.dropout:
            return "has no soft-capping, bias or dropout"
        return None

    def forward(self, q: Tensor, k: Tensor, v: Tensor, segments: Segments, scores: Scores) -> tuple[Tensor, Tensor]:
        if segments.max_q == 1 and segments.left is None:
            return _single_queries(q, k, v, segments, scores)
        wide, kv_heads, width = torch.promote_types(q.dtype, torch.float32), k.shape[1], max(q.shape[2], v.shape[2])
        out, lse = q.new_empty((*q.shape[:2], v.shape[2]), dtype=wide), q.new_empty(q.shape[:2], dtype=wide)
        outs, lses = _grouped(out, kv_heads), _grouped(lse[..., None], kv_heads)
        group, k_in, v_in, written = q.shape[1] // kv_heads, _head_major(k, width), _head_major(v, width), 0
        for strip in _strips(segments):
            q_in = _folded(widen(q[strip.queries], width), kv_heads)
            for tile in _cover(strip):
                rows, keys = tile.queries, tile.keys
                inputs = q_in[:, :, _folded_rows(tile, strip, group)], k_in[:, :, keys], v_in[:, :, keys]
                part, part_lse = _forward(*inputs, attn_mask=_mask(tile, group, q.dtype), scale=scores.scale)
                total, total_lse = outs[:, rows], lses[:, rows]
                part, part_lse = _shaped_as(total, part), part_lse.reshape(total_lse.shape)
                if rows.start == written:
                    total.copy_(part)
                    total_lse.copy_(part_lse)
                    written = rows.stop
                else:
                    total.lerp_(part.to(wide), (part_lse - total_lse).sigmoid_())
                    torch.logaddexp(total_lse, part_lse, out=total_lse)
        return out, lse

    def backward(
        self,
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        segments: Segments,
        scores: Scores,
    ) -> tuple[Tensor, Tensor, Tensor]:
        dq = q.new_zeros(q.shape, dtype=lse.dtype)
        return dq, *self.add_backward(dq, dout, q, k, v, out, lse, segments, scores)

    def add_backward(self, dq: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
        dout, q, k, v, out, lse, segments, scores = arguments
        kv_heads, width = k.shape[1], max(q.shape[2], v.shape[2])
        dk, dv = (x.new_zeros(x.shape, dtype=lse.dtype) for x in (k, v))
        dqs, dks, dvs = (_grouped(x, kv_heads) for x in (dq, dk, dv))
        group, k_in, v_in = q.shape[1] // kv_heads, _head_major(k, width), _head_major(v, width)
        for strip in _strips(segments):
            by_query = [_folded(widen(x[strip.queries], width), kv_heads) for x in (dout, q, out)]
            by_query.append(_folded(lse[strip.queries, :, None], kv_heads)[..., 0])
            for tile in _cover(strip):
                rows, keys = _folded_rows(tile, strip, group), tile.keys
                dout_in, q_in, out_in, lse_in = (x[:, :, rows] for x in by_query)
                inputs = dout_in, q_in, k_in[:, :, keys], v_in[:, :, keys], out_in, lse_in
                parts = _backward(*inputs, 0.0, False, attn_mask=_mask(tile, group, q.dtype), scale=scores.scale)
                for total, part in zip((dqs[:, tile.queries], dks[:, keys], dvs[:, keys]), parts, strict=True):
                    total.add_(_shaped_as(total, part))
                del parts, part  # before the next tile's are made
        return dk, dv


def _single_queries(q: Tensor, k: Tensor, v: Tensor, segments: Segments, scores: Scores) -> tuple[Tensor, Tensor]:
    """Each sees all its keys. A KV head's query heads take the place of queries, so its keys are read once."""
    (queries, heads, dim), value_dim = q.shape, v.shape[2]
    width = max(dim, value_dim)
    grouped = widen(q, width).reshape(queries, k.shape[1], -1, width)
    lengths = [end - start for start, end in pairwise(segments.cu_k)]
    if len(set(lengths)) == 1:  # as the keys that rows have generated usually are, so one call serves all
        batched = (widen(x, width).unflatten(0, (queries, -1)).transpose(1, 2) for x in (k, v))
        out, lse = _forward(grouped, *batched, scale=scores.scale)
    else:
        keys, values = (_head_major(x, width).split_with_sizes(lengths, 2) for x in (k, v))
        results = [_forward(*each, scale=scores.scale) for each in zip(grouped[:, :, None], keys, values, strict=True)]
        out, lse = (torch.cat(parts) for parts in zip(*results, strict=True))
    return out.reshape(queries, heads, width)[..., :value_dim], lse.reshape(queries, heads)


def _strips(segments: Segments) -> Iterator[Band]:
    """Runs of queries, which are copied into the operator's layout once for all their rectangles."""
    return (band.of_queries(queries) for band in bands(segments) for queries in _cuts(band.queries))


def _cover(band: Band) -> Iterator[Band]:
    """Rectangles in which every query sees a key. The queries of each are either the next new ones, or all old."""
    queries, keys = band.queries, band.keys
    clear = slice(max(keys.start, queries.stop - 1 + band.low), min(keys.stop, queries.start + band.high))
    if not (band.cut_left or band.cut_right):
        yield from _parts(band)
    elif length(clear) >= CLEAR_KEYS:
        yield from _parts(band.of_keys(clear))
        for edge in slice(keys.start, clear.start), slice(clear.stop, keys.stop):
            if length(edge):
                yield from _cover(band.of_keys(edge))
    elif length(queries) > EDGE_QUERIES:
        middle = queries.start + round_up(length(queries) // 2, EDGE_QUERIES)
        yield from _cover(band.of_queries(slice(queries.start, middle)))
        yield from _cover(band.of_queries(slice(middle, queries.stop)))
    else:
        yield band


def _parts(rectangle: Band) -> Iterator[Band]:
    return map(rectangle.of_keys, _cuts(rectangle.keys))


def _cuts(span: slice) -> list[slice]:
    parts = max(length(span) // PART_SIDE, 1)
    edges = (span.start + length(span) * part // parts for part in range(parts + 1))
    return [slice(*pair) for pair in pairwise(edges)]


def _head_major(x: Tensor, width: int) -> Tensor:
    """`[keys, kv_heads, dim]` -> `[kv_heads, 1, keys, width]`. KV heads are the operator's batch."""
    return widen(x, width).transpose(0, 1)[:, None]


def _grouped(x: Tensor, kv_heads: int) -> Tensor:
    """`[tokens, heads, dim]` -> `[kv_heads, tokens, group, dim]`, as a view."""
    return x.unflatten(1, (kv_heads, -1)).transpose(0, 1)


def _folded(x: Tensor, kv_heads: int) -> Tensor:
    """`[queries, heads, dim]` -> `[kv_heads, 1, queries * group, dim]`, where a run of queries is a run of rows."""
    return _grouped(x, kv_heads).flatten(1, 2)[:, None]


def _folded_rows(tile: Band, strip: Band, group: int) -> slice:
    first = strip.queries.start
    return slice((tile.queries.start - first) * group, (tile.queries.stop - first) * group)


def _shaped_as(grouped: Tensor, result: Tensor) -> Tensor:
    """One of the operator's results as `_grouped`, without the width that was added."""
    result = result.view(*grouped.shape[:3], -1)
    return result if result.shape == grouped.shape else result[..., : grouped.shape[3]]


def _mask(tile: Band, group: int, dtype: torch.dtype) -> Tensor | None:
    """In q's `dtype`: the operator silently misreads an fp32 mask beside fp64 inputs."""
    if not (tile.cut_left or tile.cut_right):
        return None
    queries, keys, shift = length(tile.queries), length(tile.keys), tile.keys.start - tile.queries.start
    low, high = max(tile.low - shift, -queries), min(tile.high - shift, keys)
    return _additive_mask(queries, keys, low, high, group, dtype)


@lru_cache(maxsize=32)
def _additive_mask(queries: int, keys: int, low: int, high: int, group: int, dtype: torch.dtype) -> Tensor:
    hidden = Band(slice(0, queries), slice(0, keys), low, high).hidden(torch.device("cpu"))
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf).repeat_interleave(group, 0)
