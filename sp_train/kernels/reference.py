"""Attention in plain PyTorch, one tile of scores at a time. It serves every call on every device, slowly."""

import random
from collections.abc import Iterator

import torch
from torch import Tensor

from sp_train.kernels.band import Band, bands, length
from sp_train.kernels.contract import Kernel, Scores
from sp_train.layout.segments import Segments


class Reference(Kernel):
    name = "reference"

    def __init__(self, tile: int = 512) -> None:
        self.tile = tile

    def refuses(self, q: Tensor, v: Tensor, scores: Scores) -> str | None:
        return None

    def forward(self, q: Tensor, k: Tensor, v: Tensor, segments: Segments, scores: Scores) -> tuple[Tensor, Tensor]:
        kv_heads, wide = k.shape[1], torch.promote_types(q.dtype, torch.float32)
        out = q.new_zeros((*q.shape[:2], v.shape[2]), dtype=wide)
        lse = q.new_full(q.shape[:2], -torch.inf, dtype=wide)
        dropout = _Dropout(scores, q.device)
        for tile in self._tiles(segments):
            rows, keys = tile.queries, tile.keys
            logits = _masked(_capped(_grouped(q[rows], kv_heads), _grouped(k[keys], kv_heads), scores), tile, scores)
            peak = logits.amax(-1, keepdim=True).nan_to_num_(neginf=0.0)
            weights = logits.sub_(peak).exp_()
            total = weights.sum(-1, keepdim=True)  # at least 1, or 0 where a bias hides the whole row
            part = (weights.mul_(dropout.draw(weights)) @ _grouped(v[keys], kv_heads)).div_(total.clamp(min=1.0))
            part_lse = _ungrouped(total.log_().add_(peak), rows).squeeze(-1)
            out[rows], lse[rows] = self.merge(out[rows], lse[rows], _ungrouped(part, rows), part_lse)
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
        kv_heads = k.shape[1]
        dq, dk, dv = (torch.zeros(x.shape, dtype=lse.dtype, device=x.device) for x in (q, k, v))
        dropout = _Dropout(scores, q.device)
        for tile in self._tiles(segments):
            rows, keys = tile.queries, tile.keys
            q_tile, dout_tile, out_tile, lse_tile = (
                _grouped(x[rows], kv_heads) for x in (q, dout, out, lse.unsqueeze(-1))
            )
            k_tile, v_tile = _grouped(k[keys], kv_heads), _grouped(v[keys], kv_heads)
            logits = _capped(q_tile, k_tile, scores)
            slope = 1 - (logits / scores.softcap).square_() if scores.softcap else 1.0
            weights = _masked(logits, tile, scores).sub_(lse_tile).exp_()
            kept = dropout.draw(weights)
            dweights = (dout_tile @ v_tile.mT).mul_(kept)
            dlogits = dweights.sub_((dout_tile * out_tile).sum(-1, keepdim=True)).mul_(weights).mul_(slope)
            dq[rows].add_(_ungrouped(dlogits @ k_tile, rows), alpha=scores.scale)
            dk[keys].add_(_ungrouped(dlogits.mT @ q_tile, keys), alpha=scores.scale)
            dv[keys].add_(_ungrouped(weights.mul_(kept).mT @ dout_tile, keys))
        return dq, dk, dv

    def _tiles(self, segments: Segments) -> Iterator[Band]:
        return (tile for band in bands(segments) for tile in band.tiles(self.tile))


class _Dropout:
    """Forward and backward visit the same tiles in the same order, so they draw the same masks."""

    def __init__(self, scores: Scores, device: torch.device) -> None:
        self.rate = scores.dropout
        if self.rate:
            # The CPU generator reads only the low 32 bits of a seed, so spread all of them first.
            self.generator = torch.Generator(device).manual_seed(random.Random(scores.seed).getrandbits(63))

    def draw(self, weights: Tensor) -> Tensor | float:
        """What to multiply these weights by."""
        if not self.rate:
            return 1.0
        kept = torch.empty_like(weights).bernoulli_(1 - self.rate, generator=self.generator)
        return kept.div_(1 - self.rate) if self.rate < 1 else kept


def _grouped(x: Tensor, kv_heads: int) -> Tensor:
    """`[tokens, heads, dim]` -> `[kv_heads, heads / kv_heads * tokens, dim]`, in at least fp32."""
    return x.transpose(0, 1).reshape(kv_heads, -1, x.shape[2]).to(torch.promote_types(x.dtype, torch.float32))


def _ungrouped(x: Tensor, tokens: slice) -> Tensor:
    return x.view(-1, length(tokens), x.shape[2]).transpose(0, 1)


def _capped(q: Tensor, k: Tensor, scores: Scores) -> Tensor:
    logits = (q @ k.mT).mul_(scores.scale)
    return logits.div_(scores.softcap).tanh_().mul_(scores.softcap) if scores.softcap else logits


def _masked(logits: Tensor, tile: Band, scores: Scores) -> Tensor:
    by_head = logits.view(-1, length(tile.queries), length(tile.keys))
    if scores.bias is not None:
        by_head.add_(scores.bias(tile.queries, tile.keys))
    if tile.cut_left or tile.cut_right:
        by_head.masked_fill_(tile.hidden(logits.device), -torch.inf)
    return logits
