"""Dense fp64 attention under autograd: what every kernel is compared with."""

from itertools import accumulate

import torch

from sp_train.layout.segments import Segments


def segments_of(lengths, left=None, right=None):
    """`lengths` holds `(queries, keys)` for each segment."""
    cu_q, cu_k = (tuple(accumulate(side, initial=0)) for side in zip(*lengths, strict=True))
    return Segments(cu_q, cu_k, left, right)


def visible(segments):
    """`[queries, keys]`, true where the query sees the key."""
    seen = torch.zeros(segments.cu_q[-1], segments.cu_k[-1], dtype=torch.bool)
    for rows, keys in segments.spans():
        distance = torch.arange(keys.start - keys.stop, 0) - torch.arange(rows.start - rows.stop, 0)[:, None]
        left, right = (torch.inf if bound is None else bound for bound in (segments.left, segments.right))
        seen[rows, keys] = (distance >= -left) & (distance <= right)
    return seen


def dense_attention(q, k, v, seen, scale, softcap=None, bias=None, kept=1.0):
    """`(out, lse)` for `[tokens, heads, dim]` inputs. `kept` multiplies the probabilities, as dropout does."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    logits = torch.einsum("qhd,khd->hqk", q, k) * scale
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    if bias is not None:
        logits = logits + bias
    logits = logits.masked_fill(~seen.to(q.device), -torch.inf)
    empty = logits.isneginf().all(-1, keepdim=True)
    weights = logits.masked_fill(empty, 0.0).softmax(-1).masked_fill(empty, 0.0)
    return torch.einsum("hqk,khd->qhd", weights * kept, v), logits.logsumexp(-1).T


def dense_results(dout, q, k, v, segments, scores, kept=1.0, dtype=torch.float64):
    """`out`, `lse`, `dq`, `dk` and `dv` of one kernel call, by name."""
    q, k, v = (x.detach().to(dtype).requires_grad_() for x in (q, k, v))
    bias = scores.bias and scores.bias(slice(0, len(q)), slice(0, len(k)))
    out, lse = dense_attention(q, k, v, visible(segments), scores.scale, scores.softcap, bias, kept)
    dq, dk, dv = torch.autograd.grad(out, (q, k, v), dout.to(dtype))
    return {"out": out.detach(), "lse": lse.detach(), "dq": dq, "dk": dk, "dv": dv}
