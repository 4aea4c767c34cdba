"""cuDNN's attention through PyTorch. On Hopper it outruns PyTorch's flash kernel, but must plan each new shape."""

from collections.abc import Iterator

import torch
from torch import Tensor

from sp_train.kernels.band import Band, bands, length, window
from sp_train.kernels.contract import Kernel, Scores
from sp_train.kernels.flash import aligned, capability, deterministic, head_width
from sp_train.layout.segments import Segments

MIN_WORK = 2**39  # queries x keys x heads x width of one segment, from which on planning its shape pays within a step
CHECKED = (
    ("causal", Segments((0, 40, 72), (0, 40, 136), None, 0)),
    ("full", Segments((0, 40), (0, 72))),
)


def pays(q: Tensor, segments: Segments) -> bool:
    """Whether these are full or causal segments, each of them large."""
    least = MIN_WORK / (q.shape[1] * q.shape[2])
    if segments.max_q * segments.max_k < least or window(segments) not in ((None, None), (None, 0)):
        return False
    sizes = [(length(rows), length(keys)) for rows, keys in segments.spans()]
    # One key more than queries would leave a rectangle of a single key, which cuDNN does not take.
    return all(queries * keys >= least and keys != queries + 1 for queries, keys in sizes)


class Cudnn(Kernel):
    """A part of "torch_cuda". It knows full rectangles and causal squares, one at a time."""

    name = "torch_cuda"

    def refuses(self, q: Tensor, v: Tensor, scores: Scores) -> str | None:
        if not torch.backends.cuda.cudnn_sdp_enabled() or not torch.backends.cudnn.is_available():
            return "is switched off"
        if capability(q.device) != (9, 0) or head_width(q, v) > 128:
            return "is used on Hopper only, up to a head width of 128"
        if scores.softcap or scores.bias or scores.dropout or deterministic(scores):
            return "is used for plain attention only"
        return None

    def forward(self, q: Tensor, k: Tensor, v: Tensor, segments: Segments, scores: Scores) -> tuple[Tensor, Tensor]:
        width, results = head_width(q, v), []
        for band in bands(segments):
            parts = []
            for tile in _rectangle_and_square(band):
                inputs = (_batched(x, width) for x in (q[tile.queries], k[tile.keys], v[tile.keys]))
                out, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
                    *inputs, attn_bias=None, compute_log_sumexp=True, is_causal=tile.cut_right, scale=scores.scale
                )
                parts.append((_unbatched(out, v.shape[2]), lse.view(q.shape[1], -1).T))
            out, lse = parts[0] if len(parts) == 1 else self.merge(*parts[0], *parts[1])
            results.append((out, lse))
        return _joined([out for out, _ in results]), _joined([lse for _, lse in results])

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
        width, unused = head_width(q, v), q.new_empty((), dtype=torch.int64)
        dqs, dks, dvs = [], [], []
        for band in bands(segments):
            rows, parts = band.queries, []
            dout_in, q_in, out_in = (_batched(x[rows], width) for x in (dout, q, out))
            lse_in = lse[rows].T.contiguous()[None, :, :, None]
            for tile in _rectangle_and_square(band):
                k_in, v_in = (_batched(x[tile.keys], width) for x in (k, v))
                dq, dk, dv = torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
                    *(dout_in, q_in, k_in, v_in, out_in, lse_in),
                    philox_seed=unused,
                    philox_offset=unused,
                    attn_bias=None,
                    cum_seq_q=None,
                    cum_seq_k=None,
                    max_q=q_in.shape[2],
                    max_k=k_in.shape[2],
                    dropout_p=0.0,
                    is_causal=tile.cut_right,
                    scale=scores.scale,
                )
                parts.append(_unbatched(dq, q.shape[2]))
                dks.append(_unbatched(dk, k.shape[2]))
                dvs.append(_unbatched(dv, v.shape[2]))
            dqs.append(parts[0] if len(parts) == 1 else parts[0].float().add_(parts[1]))
        return _joined(dqs), _joined(dks), _joined(dvs)


def _rectangle_and_square(band: Band) -> Iterator[Band]:
    """The operator's causal mask is aligned top-left, so it is only ever given a square."""
    corner = band.queries.start + band.high
    if band.cut_right and corner > band.keys.start:
        yield band.of_keys(slice(band.keys.start, corner))
        yield band.of_keys(slice(corner, band.keys.stop))
    else:
        yield band


def _batched(x: Tensor, width: int) -> Tensor:
    """`[1, heads, tokens, width]`, always with the same strides: PyTorch keeps one plan for q's, k's and v's."""
    return aligned(x, width).contiguous().view(1, *x.shape[:2], width).transpose(1, 2)


def _unbatched(x: Tensor, width: int) -> Tensor:
    return x[0, :, :, :width].transpose(0, 1)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
