"""Ascend's attention operators on the CPU, as torch-npu's documentation describes them, and strict about its limits.

They only show that the kernel agrees with our reading of that documentation. Where the device would quietly do
something unexpected, so do they; where the documentation forbids a call or is silent, they raise.
"""

from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise

import torch

COMPRESSED_MASK = torch.ones(2048, 2048, dtype=torch.bool).triu(1)


class OperatorError(RuntimeError):
    pass


def require(condition, message):
    if not condition:
        raise OperatorError(message)


@dataclass
class Operators:
    """Each method takes every argument of its schema by name, with the schema's defaults filled in."""

    max_tokens: int = 1_000_000
    max_segments: int = 1024
    max_heads: int = 256
    dtypes: tuple = (torch.float16, torch.bfloat16, torch.float32)
    calls: list = field(default_factory=list)

    def npu_fusion_attention(self, query, key, value, scale, dropout_mask, **call):
        require(dropout_mask is None, "dropout is not emulated")
        outs, peaks, totals = [], [], []
        for _, keys, logits in self._logits(query, key, value, scale, **call):
            peaks.append(logits.amax(-1))
            weights = (logits - peaks[-1][..., None]).exp()
            totals.append(weights.sum(-1))
            values = _per_query_head(value[keys], query)
            outs.append(torch.einsum("hqk,khd->qhd", weights / totals[-1][..., None], values))
        peak, total = (_pack(x, call["softmax_layout"]).to(_wide(query)) for x in (peaks, totals))
        return torch.cat(outs).to(query.dtype), peak, total, query.new_empty(0), 0, 0, 0

    def npu_fusion_attention_grad(
        self, query, key, value, dy, scale_value, softmax_max, softmax_sum, attention_in, **call
    ):
        for name, x in {"dy": dy, "attention_in": attention_in}.items():
            require(x is not None and x.shape == query.shape and x.dtype == query.dtype, f"{name} is unlike the output")
        for x in softmax_max, softmax_sum:
            require(x is not None and x.shape == (*query.shape[:2], 8), "softmax statistics are [T, N, 8]")
            require(x.dtype == _wide(query) and x.isfinite().all(), "softmax statistics are finite float32")
            require(torch.equal(x, x[..., :1].expand_as(x)), "the 8 slots of a statistic are equal")
        dqs, dks, dvs = [], [], []
        for rows, keys, logits in self._logits(query, key, value, scale_value, **call):
            peak, total = (_unpack(x[rows], call["softmax_layout"]) for x in (softmax_max, softmax_sum))
            weights, dout = (logits - peak).exp() / total, dy[rows].double()
            dweights = torch.einsum("qhd,khd->hqk", dout, _per_query_head(value[keys], query))
            dlogits = weights * (dweights - (dout * attention_in[rows]).sum(-1).T[..., None]) * scale_value
            dqs.append(torch.einsum("hqk,khd->qhd", dlogits, _per_query_head(key[keys], query)))
            dks.append(torch.einsum("hqk,qhd->khd", dlogits, query[rows].double()))
            dvs.append(torch.einsum("hqk,qhd->khd", weights, dout))
        dk, dv = (torch.cat(x).unflatten(1, (key.shape[1], -1)).sum(2) for x in (dks, dvs))
        return *(x.to(query.dtype) for x in (torch.cat(dqs), dk, dv)), query.new_empty(0), query.new_empty(0)

    def npu_attention_update(self, lse, local_out, update_type):
        require(1 <= len(lse) == len(local_out) <= 16, "1 to 16 parts")
        require(update_type in (0, 1), "update_type is 0 or 1")
        require(not (torch.is_grad_enabled() and any(x.requires_grad for x in lse + local_out)), "it has no gradient")
        first = local_out[0]
        require(first.ndim == 2 and len(first) and first.dtype in self.dtypes, "an output is [B * S * N, D]")
        require(first.shape[1] in range(8, 513, 8), "D is a multiple of 8, up to 512")
        require(all(x.shape == first.shape and x.dtype == first.dtype for x in local_out), "the outputs are alike")
        require(all(x.shape == first.shape[:1] and x.dtype == _wide(first) for x in lse), "an lse is float32 [B*S*N]")
        require(all(x.isfinite().all() for x in lse), "the result for an infinite lse is not documented")
        parts = torch.stack(lse).double()
        out = (parts.softmax(0)[..., None] * torch.stack(local_out)).sum(0).to(first.dtype)
        return out, parts.logsumexp(0).to(lse[0].dtype) if update_type else torch.full_like(lse[0], torch.nan)

    def _logits(self, query, key, value, scale, *, head_num, actual_seq_qlen, actual_seq_kvlen, **call):
        """Checks the call, and yields each sequence's query rows, key rows and masked `[N, Sq, Skv]` scores."""
        require(call["input_layout"] == "TND" and query.ndim == key.ndim == 3, "only TND is emulated")
        require(call["softmax_layout"] in ("", "TND"), 'softmax_layout is "" or "TND"')
        require(all(call[name] is None for name in ("pse", "padding_mask", "prefix", "sink")), "not emulated")
        require(call["keep_prob"] == 1, "dropout is not emulated")
        require(query.dtype == key.dtype == value.dtype and query.dtype in self.dtypes, f"dtype {query.dtype}")
        require(key.shape == value.shape, "key and value have the same shape")
        require(1 <= query.shape[2] == key.shape[2] <= 768, "D is at most 768")
        require(head_num == query.shape[1] <= self.max_heads, "head_num is the number of query heads, and limited")
        require(key.shape[1] and head_num % key.shape[1] == 0, "Nq is a multiple of Nkv")
        require(max(len(query), len(key)) <= self.max_tokens, "too many tokens")
        require(actual_seq_qlen and actual_seq_kvlen, "TND needs both lists of sequence ends")
        require(len(actual_seq_qlen) == len(actual_seq_kvlen) <= self.max_segments, "too many or unequal sequences")
        require((actual_seq_qlen[-1], actual_seq_kvlen[-1]) == (len(query), len(key)), "the ends are cumulative")
        for q_ends, k_ends in zip(pairwise([0, *actual_seq_qlen]), pairwise([0, *actual_seq_kvlen]), strict=True):
            require(q_ends[0] < q_ends[1] and k_ends[0] < k_ends[1], "an empty sequence, or a leading 0")
            rows, keys = slice(*q_ends), slice(*k_ends)
            logits = scale * torch.einsum("qhd,khd->hqk", query[rows].double(), _per_query_head(key[keys], query))
            hidden = _hidden(*logits.shape[1:], **call)
            require(not hidden.all(-1).any(), "a row with no keys is not allowed in TND")
            yield rows, keys, logits.masked_fill(hidden, -torch.inf)


def _hidden(queries, keys, atten_mask, sparse_mode, pre_tockens, next_tockens, **_):
    require(sparse_mode in range(5), f"sparse_mode {sparse_mode} is not emulated")
    require(max(abs(pre_tockens), abs(next_tockens)) < 2**31, "a band's sides are 32-bit")
    if atten_mask is None:  # whatever the mode says
        return torch.zeros(queries, keys, dtype=torch.bool)
    require(atten_mask.dtype in (torch.bool, torch.uint8) and atten_mask.ndim == 2, "a TND mask is 2D bool or uint8")
    if sparse_mode < 2:
        require(atten_mask.shape[0] >= queries and atten_mask.shape[1] >= keys, "the mask is [max Sq, max Skv]")
        return atten_mask[:queries, :keys].bool()
    # The device does not look, and returns wrong numbers.
    require(_is_compressed(atten_mask), "modes 2 to 4 take the compressed mask: 2048 by 2048, true above the diagonal")
    ahead = torch.arange(keys) - torch.arange(queries)[:, None] - (0 if sparse_mode == 2 else keys - queries)
    return (ahead > next_tockens) | (ahead < -pre_tockens) if sparse_mode == 4 else ahead > 0


@lru_cache(maxsize=1)  # by identity
def _is_compressed(mask):
    return torch.equal(mask.bool(), COMPRESSED_MASK)


def _pack(statistics, layout):
    """Each sequence's `[N, S]` -> `[T, N, 8]`. By default only the shape is that, and each sequence is head-major."""
    blocks = [x.T if layout == "TND" else x.reshape(x.shape[::-1]) for x in statistics]
    return torch.cat(blocks)[..., None].repeat(1, 1, 8)


def _unpack(block, layout):
    first = block[..., 0].double()
    return (first.T if layout == "TND" else first.reshape(first.shape[::-1]))[..., None]


def _per_query_head(kv, query):
    return kv.double().repeat_interleave(query.shape[1] // kv.shape[1], dim=1)


def _wide(x):
    return torch.promote_types(x.dtype, torch.float32)
