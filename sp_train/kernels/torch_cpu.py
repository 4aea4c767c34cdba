"""PyTorch's CPU flash kernel, on rectangles that cover the mask closely.

Its own causal mode is aligned top-left, and multiplies whole blocks of 512 keys across the diagonal: twice the needed
work on a short document. So every mask is cut into large unmasked rectangles, and thin masked ones along its edges.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise, product
from typing import Any

import torch
from torch import Tensor

from sp_train.kernels.band import Band, bands, length
from sp_train.kernels.contract import Kernel, Scores
from sp_train.kernels.shapes import round_up, widen
from sp_train.layout.segments import Segments

EDGE_QUERIES = 128  # the height of a masked rectangle
CLEAR_KEYS = 256  # narrower unmasked rectangles are not worth a call and a merge of their own
TALL_QUERIES = 768  # from here on the operator uses its largest and fastest block of queries
PART_SIDE = 1024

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
        wide, value_dim, width = torch.promote_types(q.dtype, torch.float32), v.shape[2], max(q.shape[2], v.shape[2])
        out, lse = q.new_empty((*q.shape[:2], value_dim), dtype=wide), q.new_empty(q.shape[:2], dtype=wide)
        q, kv_heads, written = widen(q, width), k.shape[1], 0
        for tile in (tile for band in bands(segments) for tile in _cover(band)):
            rows, keys = tile.queries, tile.keys
            q_tile = _to_operator(q[rows], kv_heads)
            k_tile, v_tile = _head_major(k[keys], width), _head_major(v[keys], width)
            part, part_lse = _forward(q_tile, k_tile, v_tile, attn_mask=_mask(tile, q_tile), scale=scores.scale)
            part, part_lse = _from_operator(part[..., :value_dim], rows), _from_operator(part_lse[..., None], rows)
            total, total_lse = out[rows].view(part.shape), lse[rows].view(part_lse.shape)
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
        dim, value_dim, width = q.shape[2], v.shape[2], max(q.shape[2], v.shape[2])
        dk, dv = (x.new_zeros(x.shape, dtype=lse.dtype) for x in (k, v))
        by_query = *(widen(x, width) for x in (dout, q, out)), lse[..., None]
        for tile in (tile for band in bands(segments) for tile in _cover(band)):
            rows, keys = tile.queries, tile.keys
            dout_tile, q_tile, out_tile, lse_tile = (_to_operator(x[rows], k.shape[1]) for x in by_query)
            saved = q_tile, _head_major(k[keys], width), _head_major(v[keys], width), out_tile, lse_tile[..., 0]
            dq_part, dk_part, dv_part = _backward(
                dout_tile, *saved, 0.0, False, attn_mask=_mask(tile, q_tile), scale=scores.scale
            )
            dq_part = _from_operator(dq_part[..., :dim], rows)
            dq[rows].view(dq_part.shape).add_(dq_part)
            dk[keys].add_(dk_part[:, 0, :, :dim].transpose(0, 1))
            dv[keys].add_(dv_part[:, 0, :, :value_dim].transpose(0, 1))
            del saved, dq_part, dk_part, dv_part  # before the next tile's are made
        return dk, dv


def _single_queries(q: Tensor, k: Tensor, v: Tensor, segments: Segments, scores: Scores) -> tuple[Tensor, Tensor]:
    """Each sees all its keys. A KV head's query heads take the place of queries, so its keys are read once."""
    (queries, heads, dim), value_dim = q.shape, v.shape[2]
    width = max(dim, value_dim)
    grouped = widen(q, width).reshape(queries, k.shape[1], 1, -1, width).unbind()
    lengths = [end - start for start, end in pairwise(segments.cu_k)]
    keys, values = (_head_major(x, width).split_with_sizes(lengths, 2) for x in (k, v))
    results = [_forward(*inputs, scale=scores.scale) for inputs in zip(grouped, keys, values, strict=True)]
    out, lse = (torch.cat(parts) for parts in zip(*results, strict=True))
    return out.reshape(queries, heads, width)[..., :value_dim], lse.reshape(queries, heads)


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
    """Parts that are just large enough to be fast, since each has its outputs made anew."""

    def cuts(span: slice) -> list[slice]:
        parts = max(length(span) // PART_SIDE, 1)
        edges = (span.start + length(span) * part // parts for part in range(parts + 1))
        return [slice(*pair) for pair in pairwise(edges)]

    for queries, keys in product(cuts(rectangle.queries), cuts(rectangle.keys)):
        yield rectangle.of_queries(queries).of_keys(keys)


def _head_major(x: Tensor, width: int) -> Tensor:
    """`[keys, kv_heads, dim]` -> `[kv_heads, 1, keys, width]`. KV heads are the operator's batch."""
    return widen(x, width).transpose(0, 1)[:, None]


def _to_operator(x: Tensor, kv_heads: int) -> Tensor:
    """`[queries, heads, dim]` -> `[kv_heads, group, queries, dim]`. Few queries are folded with their group."""
    grouped = x.unflatten(1, (kv_heads, -1)).permute(1, 2, 0, 3)
    return grouped if len(x) >= TALL_QUERIES else grouped.flatten(1, 2)[:, None]


def _from_operator(x: Tensor, queries: slice) -> Tensor:
    """Either form of `_to_operator` -> `[queries, kv_heads, group, dim]`."""
    return x.view(len(x), -1, length(queries), x.shape[3]).permute(2, 0, 1, 3)


def _mask(tile: Band, q: Tensor) -> Tensor | None:
    if not (tile.cut_left or tile.cut_right):
        return None
    queries, keys, shift = length(tile.queries), length(tile.keys), tile.keys.start - tile.queries.start
    low, high = max(tile.low - shift, -queries), min(tile.high - shift, keys)
    # In q's dtype: the operator silently misreads an fp32 mask beside fp64 inputs.
    return _additive_mask(queries, keys, low, high, q.shape[2] // queries, q.dtype)


@lru_cache(maxsize=32)
def _additive_mask(queries: int, keys: int, low: int, high: int, repeats: int, dtype: torch.dtype) -> Tensor:
    hidden = Band(slice(0, queries), slice(0, keys), low, high).hidden(torch.device("cpu"))
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf).repeat(repeats, 1)
