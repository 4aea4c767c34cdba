"""cuDNN's attention, through PyTorch. It is what stock `sdpa` runs on Hopper and Blackwell.

cuDNN builds a plan for each new shape and each thread, which takes far longer than a call. So it gets few shapes. A
causal square is padded to a round length, and a rectangle is cut into tiles whose sides are powers of two. Short
segments, windows and the rectangles' ragged edges go to PyTorch's flash kernel.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache

import torch
from torch import Tensor

from sp_train.kernels.band import Band, length, window
from sp_train.kernels.contract import Kernel, Scores, deterministic
from sp_train.kernels.flash import Varlen
from sp_train.kernels.pieces import Subcall, long_and_short
from sp_train.kernels.shapes import round_up
from sp_train.kernels.torch_cuda import TorchCuda
from sp_train.layout.segments import Segments

PADDED_LENGTHS = 64  # between one power of two and the next. Padding then adds 1% to the work, and at most 3%.


class Cudnn(TorchCuda):
    name = "cudnn"

    def __init__(self, smallest_tile: int = 2048, shortest_segment: int = 8192, full_device: int = 16384) -> None:
        """`full_device` is how many rows, over all heads, give each multiprocessor a block to work on."""
        self.smallest_tile, self.shortest_segment, self.full_device = smallest_tile, shortest_segment, full_device

    def for_tiny_inputs(self) -> Kernel:
        return Cudnn(smallest_tile=128, shortest_segment=128, full_device=128)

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
        calls = super().pieces(q, k, segments)
        return [piece.inside(call) for call in calls for piece in self._by_length(call.segments, q.shape[1])]

    def _by_length(self, segments: Segments, heads: int) -> Iterator[Subcall]:
        """The tiles of each long segment, and one call for each run of short ones."""
        has_mask = window(segments) in ((None, None), (None, 0))
        for part in long_and_short(segments, self.shortest_segment if has_mask else math.inf):
            yield from map(Subcall.of_band, self._tiles(part, heads)) if isinstance(part, Band) else [part]

    def _tiles(self, band: Band, heads: int) -> Iterator[Band]:
        """cuDNN's causal mask is aligned top-left, so a causal segment is a square and the rectangle before it."""
        corner = band.queries.start + band.high if band.cut_right else band.keys.stop
        if band.cut_right:
            yield Band(band.queries, slice(corner, band.keys.stop), band.low, band.high)
        smallest = max(self.smallest_tile, _power_of_two(self.full_device // heads))
        keys = slice(band.keys.start, corner)
        (row_blocks, other_rows), (key_blocks, other_keys) = _cut(band.queries, smallest), _cut(keys, smallest)
        rectangles = [(rows, block) for rows in row_blocks for block in key_blocks]
        rectangles += [(slice(band.queries.start, other_rows.start), other_keys), (other_rows, keys)]
        yield from (Band(*sides, band.low, band.high) for sides in rectangles if all(map(length, sides)))

    def _planned_lengths(self, q: Tensor, k: Tensor, varlen: Varlen) -> tuple[int, int] | None:
        """The queries and keys that cuDNN is given for this call, or None if flash attention takes it."""
        if len(varlen.segments) > 1 or varlen.left is not None or varlen.right is not None:
            return None
        if not varlen.causal:
            is_tile = all(len(x) >= self.smallest_tile and len(x).bit_count() == 1 for x in (q, k))
            return (len(q), len(k)) if is_tile else None
        if len(q) != len(k) or len(q) < self.shortest_segment:
            return None
        # Only the added queries see the added keys, and their output has no gradient. So padding changes nothing.
        padded = round_up(len(q), max(_power_of_two(len(q)) // PADDED_LENGTHS, self.smallest_tile // 4))
        return padded, padded

    def _forward(self, q: Tensor, k: Tensor, v: Tensor, varlen: Varlen, scores: Scores) -> Sequence[Tensor]:
        if (lengths := self._planned_lengths(q, k, varlen)) is None:
            return super()._forward(q, k, v, varlen, scores)
        queries, keys = lengths
        out, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
            *map(_batched, (q, k, v), (queries, keys, keys)),
            attn_bias=None,
            compute_log_sumexp=True,
            is_causal=varlen.causal,
            scale=scores.scale,
        )
        return _unbatched(out, q), lse.view(q.shape[1], queries)[:, : len(q)]

    def _backward(self, tensors: Sequence[Tensor], varlen: Varlen, scores: Scores) -> Sequence[Tensor]:
        _, q, k, v, _, lse = tensors
        if (lengths := self._planned_lengths(q, k, varlen)) is None:
            return super()._backward(tensors, varlen, scores)
        (queries, keys), unused = lengths, q.new_empty((), dtype=torch.int64)
        grads = torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
            *map(_batched, tensors[:5], (queries, queries, keys, keys, queries)),
            logsumexp=_padded(lse, queries, dim=1).view(1, -1, queries, 1),
            philox_seed=unused,
            philox_offset=unused,
            attn_bias=None,
            cum_seq_q=None,
            cum_seq_k=None,
            max_q=queries,
            max_k=keys,
            dropout_p=0.0,
            is_causal=varlen.causal,
            scale=scores.scale,
        )
        return list(map(_unbatched, grads, (q, k, v)))


@cache
def cudnn_version() -> int:
    return torch.backends.cudnn.version() or 0


def _cut(span: slice, smallest: int) -> tuple[list[slice], slice]:
    """Blocks whose lengths are falling powers of two, and the rest."""
    blocks, start = [], span.start
    while (size := _power_of_two(span.stop - start)) >= smallest:
        blocks.append(slice(start, start + size))
        start += size
    return blocks, slice(start, span.stop)


def _power_of_two(number: int) -> int:
    """The largest that is not above `number`, or 0."""
    return (1 << number.bit_length()) // 2


def _padded(x: Tensor, size: int, dim: int = 0) -> Tensor:
    """Contiguous, with zeros at the end of `dim`."""
    if x.shape[dim] == size:
        return x.contiguous()
    padded = x.new_empty(*x.shape[:dim], size, *x.shape[dim + 1 :])
    given, added = padded.split([x.shape[dim], size - x.shape[dim]], dim)
    given.copy_(x)
    added.zero_()
    return padded


def _batched(x: Tensor, tokens: int) -> Tensor:
    """`[1, heads, tokens, width]`, always with the same strides, since they are part of what is planned."""
    return _padded(x, tokens).view(1, tokens, *x.shape[1:]).transpose(1, 2)


def _unbatched(x: Tensor, like: Tensor) -> Tensor:
    return x[0].transpose(0, 1)[: len(like)]
