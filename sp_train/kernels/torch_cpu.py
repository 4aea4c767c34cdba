"""PyTorch's CPU flash kernel. It knows full and top-left causal rectangles, so other masks are cut into those."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from sp_train.kernels.band import Band, bands, split
from sp_train.kernels.contract import Kernel, Scores
from sp_train.layout.segments import Segments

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
        wide, width = torch.promote_types(q.dtype, torch.float32), max(q.shape[2], v.shape[2])
        out = q.new_zeros((*q.shape[:2], v.shape[2]), dtype=wide)
        lse = q.new_full(q.shape[:2], -torch.inf, dtype=wide)
        for tile in _tiles(segments):
            r, c = tile.queries, tile.keys
            causal, mask = _mask(tile, q)
            o, s = _forward(
                *(_heads(x, width) for x in (q[r], k[c], v[c])), 0.0, causal, attn_mask=mask, scale=scores.scale
            )
            out[r], lse[r] = self.merge(out[r], lse[r], o[0].transpose(0, 1)[..., : v.shape[2]], s[0].T)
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
        width = max(q.shape[2], v.shape[2])
        dq, dk, dv = (torch.zeros(x.shape, dtype=lse.dtype) for x in (q, k, v))
        for tile in _tiles(segments):
            r, c = tile.queries, tile.keys
            causal, mask = _mask(tile, q)
            inputs = [_heads(x, width) for x in (dout[r], q[r], k[c], v[c], out[r])]
            parts = _backward(*inputs, lse[r].contiguous().T[None], 0.0, causal, attn_mask=mask, scale=scores.scale)
            for total, part in zip((dq[r], dk[c], dv[c]), parts, strict=True):
                total.add_(part[0].transpose(0, 1)[..., : total.shape[2]])
        return dq, dk, dv


def _heads(x: Tensor, width: int) -> Tensor:
    return pad(x, (0, width - x.shape[2])).transpose(0, 1).contiguous()[None]


def _tiles(segments: Segments) -> Iterator[Band]:
    for band in bands(segments):
        corner = band.queries.start + band.high
        if band.cut_left:
            yield from (band.of_queries(queries) for queries in split(band.queries, 256))
        elif band.cut_right and corner > band.keys.start:
            yield band.of_keys(slice(band.keys.start, corner))
            yield band.of_keys(slice(corner, band.keys.stop))
        else:
            yield band


def _mask(tile: Band, q: Tensor) -> tuple[bool, Tensor | None]:
    if not tile.cut_left and (not tile.cut_right or tile.queries.start + tile.high == tile.keys.start):
        return tile.cut_right, None
    hidden = tile.hidden(q.device)
    return False, q.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
