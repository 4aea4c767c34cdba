"""The Triton programs. Only fused.py imports this file, and only once it is about to launch one.

In attention, one program serves one query, one KV head and a block of its query heads. Those heads are the rows of its
matrix products, and the keys that the query has chosen are their columns, read straight from their places.

A row of kv has two parts, `a` and `b`, since a block's width must be a power of two. They are a key and its value, or
the two parts of a latent, which are both key and value. Offsets are 64-bit.
"""

from typing import no_type_check

import triton
import triton.language as tl


@triton.jit
@no_type_check
def _load(pointer, rows, valid, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """`[rows, BLOCK]`, from the offsets `rows`, with zeros past `WIDTH` and in the rows that are not `valid`."""
    columns = tl.arange(0, BLOCK)[None, :]
    return tl.load(pointer + rows[:, None] + columns, mask=valid[:, None] & (columns < WIDTH), other=0.0)


@triton.jit
@no_type_check
def _store(pointer, rows, valid, values, WIDTH: tl.constexpr, ADD: tl.constexpr):
    columns = tl.arange(0, values.shape[1])[None, :]
    places, inside = pointer + rows[:, None] + columns, valid[:, None] & (columns < WIDTH)
    if ADD:
        tl.atomic_add(places, values, mask=inside, sem="relaxed")
    else:
        tl.store(places, values.to(pointer.dtype.element_ty), mask=inside)


@triton.jit
@no_type_check
def _dot(first, second, total=None):
    return tl.dot(first, second, total, input_precision="ieee")


@triton.jit
@no_type_check
def _own_heads(kv_head, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, BLOCK_HEADS: tl.constexpr):
    """This program's query, its heads among `[queries * heads]`, and which of them exist."""
    blocks = (GROUP + BLOCK_HEADS - 1) // BLOCK_HEADS
    query = tl.program_id(0).to(tl.int64) // blocks
    in_group = tl.program_id(0) % blocks * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    return query, (query * KV_HEADS + kv_head) * GROUP + in_group, in_group < GROUP


@triton.jit
@no_type_check
def _chosen_rows(indices, start, end, kv_head, KV_HEADS: tl.constexpr, BLOCK_KEYS: tl.constexpr):
    """A block of the query's keys among `[keys * kv_heads]`, and which of them exist."""
    turns = start + tl.arange(0, BLOCK_KEYS)
    keys = tl.load(indices + turns, mask=turns < end, other=-1)
    return keys.to(tl.int64) * KV_HEADS + kv_head, keys >= 0


@triton.jit
@no_type_check
def _capped(logits, SOFTCAP: tl.constexpr):
    if SOFTCAP > 0:
        logits = SOFTCAP * (2 * tl.sigmoid(2 / SOFTCAP * logits) - 1)  # tanh
    return logits


@triton.jit(do_not_specialize=["budget"])
@no_type_check
def attention_forward(
    q, kv, indices, out, lse, scale, budget,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, A: tl.constexpr, B: tl.constexpr,
    LATENT: tl.constexpr, SOFTCAP: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_KEYS: tl.constexpr, BLOCK_A: tl.constexpr, BLOCK_B: tl.constexpr,
):  # fmt: skip
    kv_head = tl.program_id(2)
    query, heads, real = _own_heads(kv_head, KV_HEADS, GROUP, BLOCK_HEADS)
    q_rows, out_rows = heads * (A + B * LATENT), heads * (A * LATENT + B)
    q_a = _load(q, q_rows, real, A, BLOCK_A)
    out_b = tl.zeros((BLOCK_HEADS, BLOCK_B), tl.float32)
    if LATENT:
        q_b = _load(q + A, q_rows, real, B, BLOCK_B)
        out_a = tl.zeros((BLOCK_HEADS, BLOCK_A), tl.float32)
    largest = tl.full((BLOCK_HEADS,), -1e30, tl.float32)  # finite, so that a block with no keys makes no NaN
    total = tl.zeros((BLOCK_HEADS,), tl.float32)

    for start in range(0, budget, BLOCK_KEYS):
        keys, chosen = _chosen_rows(indices + query * budget, start, budget, kv_head, KV_HEADS, BLOCK_KEYS)
        a = _load(kv, keys * (A + B), chosen, A, BLOCK_A)
        b = _load(kv + A, keys * (A + B), chosen, B, BLOCK_B)
        logits = _dot(q_a, tl.trans(a))
        if LATENT:
            logits = _dot(q_b, tl.trans(b), logits)
        logits = tl.where(chosen[None, :], _capped(logits * scale, SOFTCAP), float("-inf"))

        new_largest = tl.maximum(largest, tl.max(logits, 1))
        weights, decay = tl.exp(logits - new_largest[:, None]), tl.exp(largest - new_largest)
        largest, total = new_largest, total * decay + tl.sum(weights, 1)
        out_b = _dot(weights.to(b.dtype), b, out_b * decay[:, None])
        if LATENT:
            out_a = _dot(weights.to(a.dtype), a, out_a * decay[:, None])

    divisor = tl.where(total > 0, total, 1.0)
    _store(out + A * LATENT, out_rows, real, out_b / divisor[:, None], B, False)
    if LATENT:
        _store(out, out_rows, real, out_a / divisor[:, None], A, False)
    tl.store(lse + heads, tl.where(total == 0, float("-inf"), largest + tl.log(divisor)), mask=real)


@triton.jit(do_not_specialize=["budget"])
@no_type_check
def attention_backward(
    dout, q, kv, out, lse, indices, edges, dq, dkv, scale, budget,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, A: tl.constexpr, B: tl.constexpr,
    LATENT: tl.constexpr, SOFTCAP: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_KEYS: tl.constexpr, BLOCK_A: tl.constexpr, BLOCK_B: tl.constexpr,
):  # fmt: skip
    """Serves the keys in one slab, which lie between two `edges` of the indices. Gradients are added in fp32."""
    kv_head = tl.program_id(2)
    query, heads, real = _own_heads(kv_head, KV_HEADS, GROUP, BLOCK_HEADS)
    edges += query * (tl.num_programs(1) + 1) + tl.program_id(1)
    begin, end = tl.load(edges), tl.load(edges + 1)
    if begin == end:
        return
    q_rows, out_rows = heads * (A + B * LATENT), heads * (A * LATENT + B)
    q_a, dout_b = _load(q, q_rows, real, A, BLOCK_A), _load(dout + A * LATENT, out_rows, real, B, BLOCK_B)
    mean = tl.sum(dout_b.to(tl.float32) * _load(out + A * LATENT, out_rows, real, B, BLOCK_B), 1)
    dq_a = tl.zeros((BLOCK_HEADS, BLOCK_A), tl.float32)
    if LATENT:
        q_b, dout_a = _load(q + A, q_rows, real, B, BLOCK_B), _load(dout, out_rows, real, A, BLOCK_A)
        mean += tl.sum(dout_a.to(tl.float32) * _load(out, out_rows, real, A, BLOCK_A), 1)
        dq_b = tl.zeros((BLOCK_HEADS, BLOCK_B), tl.float32)
    normalizer = tl.load(lse + heads, mask=real, other=0.0)

    for start in range(begin, end, BLOCK_KEYS):
        keys, chosen = _chosen_rows(indices + query * budget, start, end, kv_head, KV_HEADS, BLOCK_KEYS)
        a = _load(kv, keys * (A + B), chosen, A, BLOCK_A)
        b = _load(kv + A, keys * (A + B), chosen, B, BLOCK_B)
        logits, dweights = _dot(q_a, tl.trans(a)), _dot(dout_b, tl.trans(b))
        if LATENT:
            logits, dweights = _dot(q_b, tl.trans(b), logits), _dot(dout_a, tl.trans(a), dweights)
        logits = _capped(logits * scale, SOFTCAP)
        weights = tl.exp(tl.where(chosen[None, :], logits - normalizer[:, None], float("-inf")))
        dlogits = weights * (dweights - mean[:, None]) * scale
        if SOFTCAP > 0:
            dlogits *= 1 - (logits / SOFTCAP) * (logits / SOFTCAP)
        weights, dlogits = weights.to(a.dtype), dlogits.to(a.dtype)

        dq_a, d_a = _dot(dlogits, a, dq_a), _dot(tl.trans(dlogits), q_a)
        if LATENT:
            d_a = _dot(tl.trans(weights), dout_a, d_a)
        _store(dkv, keys * (A + B), chosen, d_a, A, True)
        d_b = _dot(tl.trans(weights), dout_b)
        if LATENT:
            dq_b, d_b = _dot(dlogits, b, dq_b), _dot(tl.trans(dlogits), q_b, d_b)
        _store(dkv + A, keys * (A + B), chosen, d_b, B, True)

    _store(dq, q_rows, real, dq_a, A, True)
    if LATENT:
        _store(dq + A, q_rows, real, dq_b, B, True)


@triton.jit(do_not_specialize=["queries", "keys", "first_key", "terms"])
@no_type_check
def indexer_scores(
    q, k, weights, bounds, out, queries, keys, first_key, terms,
    HEADS: tl.constexpr, DIM: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr, BLOCK_KEYS: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    """A block of queries by a block of keys. The heads are summed in registers, and a hidden block is skipped."""
    key_blocks = tl.cdiv(keys, BLOCK_KEYS)
    rows = (tl.program_id(0) // key_blocks).to(tl.int64) * BLOCK_QUERIES + tl.arange(0, BLOCK_QUERIES)
    columns = tl.program_id(0) % key_blocks * BLOCK_KEYS + tl.arange(0, BLOCK_KEYS)
    real, numbers = rows < queries, first_key + columns[None, :]
    visible = tl.zeros((BLOCK_QUERIES, BLOCK_KEYS), tl.int1)
    for term in range(terms):
        edges = bounds + (rows * terms + term) * 2
        lo, hi = tl.load(edges, mask=real, other=0), tl.load(edges + 1, mask=real, other=0)
        visible |= (numbers >= lo[:, None]) & (numbers < hi[:, None])

    total = tl.zeros((BLOCK_QUERIES, BLOCK_KEYS), tl.float32)
    if tl.max(visible.to(tl.int32)) > 0:
        block = tl.trans(_load(k, columns.to(tl.int64) * DIM, columns < keys, DIM, BLOCK_DIM))
        for head in range(HEADS):
            products = _dot(_load(q, (rows * HEADS + head) * DIM, real, DIM, BLOCK_DIM), block)
            total += tl.maximum(products, 0.0) * tl.load(weights + rows * HEADS + head, mask=real, other=0.0)[:, None]
    inside = real[:, None] & (columns[None, :] < keys)
    tl.store(out + rows[:, None] * keys + columns[None, :], tl.where(visible, total, float("-inf")), mask=inside)
