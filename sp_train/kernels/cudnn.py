"""cuDNN's attention, through PyTorch. It is what stock `sdpa` runs on Hopper and Blackwell.

cuDNN builds a plan for each new shape, which takes far longer than a call. So it only gets tiles whose sides are powers
of two, of which there are few. Short segments, windows and what is left over go to PyTorch's flash kernel.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import groupby

import torch
from torch import Tensor

from sp_train.kernels.band import Band, length, window
from sp_train.kernels.contract import Kernel, Scores, deterministic
from sp_train.kernels.flash import Varlen
from sp_train.kernels.pieces import Subcall, band_of
from sp_train.kernels.torch_cuda import TorchCuda
from sp_train.layout.segments import Segments


class Cudnn(TorchCuda):
    name = "cudnn"

    def __init__(self, smallest_tile: int = 2048, shortest_segment: int = 8192) -> None:
        self.smallest_tile, self.shortest_segment = smallest_tile, shortest_segment

    def for_tiny_inputs(self) -> Kernel:
        return Cudnn(smallest_tile=128, shortest_segment=128)

    def _refuses(self, capability: tuple[int, int], width: int, scores: Scores) -> str | None:
        if scores.dropout or deterministic(scores):
            return "is not used for dropout or a deterministic backward"
        if not (cudnn_version() and torch.backends.cuda.cudnn_sdp_enabled()):
            return "is missing from this build of PyTorch, or switched off"
        widest = 256 if capability == (9, 0) and cudnn_version() >= 91002 else 128
        if width > widest:
            return f"needs a head width of at most {widest} here, not {width}"
        return super()._refuses(capability, width, scores)

    def pieces(self, q: Tensor, k: Tensor, segments: Segments) -> list[Subcall]:
        if segments.max_q < self.shortest_segment or window(segments) not in ((None, None), (None, 0)):
            return super().pieces(q, k, segments)
        long = [min(length(rows), length(keys)) >= self.shortest_segment for rows, keys in segments.spans()]
        pieces: list[Subcall] = []
        for is_long, group in groupby(range(len(segments)), long.__getitem__):
            run = list(group)
            if is_long:
                pieces += [Subcall.of_band(tile) for index in run for tile in self._tiles(band_of(segments, index))]
            else:
                firsts = run[:: self.most_segments]
                pieces += [Subcall.of_run(segments, n, min(n + self.most_segments, run[-1] + 1)) for n in firsts]
        return pieces

    def _tiles(self, band: Band) -> Iterator[Band]:
        """Rectangles and causal squares, since cuDNN's causal mask is aligned top-left. Then the rows left over."""
        blocks, other_rows = self._cut(band.queries)
        corner = band.queries.start + band.high if band.cut_right else band.keys.stop
        clear, other_keys = self._cut(slice(band.keys.start, corner))
        for rows in blocks:
            if band.cut_right:
                clear = [*clear, slice(rows.start + band.high, rows.stop + band.high)]
            yield from (Band(rows, keys, band.low, band.high) for keys in clear)
        if length(other_keys):
            yield Band(slice(band.queries.start, other_rows.start), other_keys, band.low, band.high)
        if length(other_rows):
            yield band.of_queries(other_rows)

    def _cut(self, span: slice) -> tuple[list[slice], slice]:
        """Blocks whose lengths are falling powers of two, and the rest."""
        blocks, start = [], span.start
        while span.stop - start >= self.smallest_tile:
            blocks.append(slice(start, start + (1 << (span.stop - start).bit_length() - 1)))
            start = blocks[-1].stop
        return blocks, slice(start, span.stop)

    def _is_tile(self, q: Tensor, k: Tensor, varlen: Varlen) -> bool:
        fixed_sizes = all(len(x) >= self.smallest_tile and len(x).bit_count() == 1 for x in (q, k))
        plain = len(q) == len(k) if varlen.causal else varlen.left is None and varlen.right is None
        return len(varlen.cu_q) == 2 and fixed_sizes and plain

    def _forward(self, q: Tensor, k: Tensor, v: Tensor, varlen: Varlen, scores: Scores) -> Sequence[Tensor]:
        if not self._is_tile(q, k, varlen):
            return super()._forward(q, k, v, varlen, scores)
        out, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
            *map(_batched, (q, k, v)),
            attn_bias=None,
            compute_log_sumexp=True,
            is_causal=varlen.causal,
            scale=scores.scale,
        )
        return out[0].transpose(0, 1), lse.view(q.shape[1], len(q))

    def _backward(self, tensors: Sequence[Tensor], varlen: Varlen, scores: Scores) -> Sequence[Tensor]:
        _, q, k, _, _, lse = tensors
        if not self._is_tile(q, k, varlen):
            return super()._backward(tensors, varlen, scores)
        unused = q.new_empty((), dtype=torch.int64)
        grads = torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
            *map(_batched, tensors[:5]),
            logsumexp=lse.view(1, *lse.shape, 1),
            philox_seed=unused,
            philox_offset=unused,
            attn_bias=None,
            cum_seq_q=None,
            cum_seq_k=None,
            max_q=len(q),
            max_k=len(k),
            dropout_p=0.0,
            is_causal=varlen.causal,
            scale=scores.scale,
        )
        return [grad[0].transpose(0, 1) for grad in grads]


@cache
def cudnn_version() -> int:
    return torch.backends.cudnn.version() or 0


def _batched(x: Tensor) -> Tensor:
    """`[1, heads, tokens, width]`, always with the same strides, since they are part of what is planned."""
    return x.contiguous().view(1, *x.shape).transpose(1, 2)
