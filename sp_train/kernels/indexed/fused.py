"""The Triton programs as PyTorch operators, with the sizes of their blocks.

As operators they show in a profile, and a rehearsal can count them on tensors that have no values.
"""

from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from sp_train.kernels.contract import Scores, deterministic
from sp_train.kernels.indexed.contract import IndexedKernel, Selection, value_dim

TRITON_DEVICES = ("cuda", "meta")  # a rehearsal of another accelerator than a GPU takes `meta` out
SMALLEST_BLOCK = 16  # of a matrix product
KEY_BLOCK_BYTES = 2**15  # a block of chosen keys, so that two of them and the queries fit into shared memory
SLAB_BYTES = 24 * 2**20  # of keys with their gradients: half of the L2 cache of an H100
SUMMED_VALUES = 20 * 2**10  # of a block of heads' output, which stays in registers


class Triton(IndexedKernel):
    """Reads each chosen key inside the product, so nothing of the size of queries by budget by width is stored."""

    name = "triton"

    def __init__(self, slabs: int | None = None) -> None:
        """By default, backward takes as many `slabs` as pay."""
        self.slabs = slabs

    def refuses(self, q: Tensor, scores: Scores) -> str | None:
        if scores.dropout:
            return "has no dropout"
        if deterministic(scores):
            return "adds the keys' gradients in any order"
        return cannot_launch(q)

    def forward(self, q: Tensor, kv: Tensor, selection: Selection, scores: Scores) -> tuple[Tensor, Tensor]:
        return indexed_forward(q, kv, selection.indices.contiguous(), scores.scale, scores.softcap or 0.0)

    def backward(
        self,
        dout: Tensor,
        q: Tensor,
        kv: Tensor,
        out: Tensor,
        lse: Tensor,
        dkv: Tensor,
        selection: Selection,
        scores: Scores,
    ) -> Tensor:
        indices, slabs = selection.indices, self.slabs or count_slabs(q, kv, selection.indices.shape[1])
        if slabs > 1:
            indices = indices.sort().values
            borders = torch.arange(slabs + 1, dtype=torch.int32, device=q.device) * -(-len(kv) // slabs)
            edges = torch.searchsorted(indices, borders.repeat(len(q), 1), out_int32=True)
        else:
            edges = torch.arange(2, dtype=torch.int32, device=q.device).repeat(len(q), 1) * indices.shape[1]
        dq = torch.zeros_like(q, dtype=dkv.dtype)
        tensors = (x.contiguous() for x in (dout, q, kv, out, lse, indices, edges))
        indexed_backward(*tensors, dq, dkv, scores.scale, scores.softcap or 0.0)
        return dq.to(q.dtype)


def count_slabs(q: Tensor, kv: Tensor, budget: int) -> int:
    """Backward serves all queries on one *slab* of the keys before the next, so that its adds stay in the L2 cache.

    But each slab reads the queries again. Where that would cost more than half of what it saves, there is only one.
    """
    key_bytes, query_bytes = backward_bytes(q, kv)
    slabs = -(-len(kv) * kv.shape[2] * (kv.itemsize + 4) // SLAB_BYTES)
    return slabs if 2 * slabs * query_bytes <= budget * key_bytes else 1


def backward_bytes(q: Tensor, kv: Tensor) -> tuple[int, int]:
    """What backward reads and writes for a chosen key, and for a query. An add in fp32 does both."""
    (_, heads, dim), (_, kv_heads, width), size = q.shape, kv.shape, q.itemsize
    return kv_heads * width * (size + 8), heads * (dim * (size + 8) + 2 * value_dim(q, kv) * size)


def cannot_launch(q: Tensor) -> str | None:
    if q.device.type not in TRITON_DEVICES:
        return f"needs CUDA tensors, not {q.device.type}"
    if q.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        return f"needs float16, bfloat16 or float32, not {q.dtype}"
    return None if q.is_meta or _has_triton() else "needs the triton package"


@cache
def _has_triton() -> bool:
    return find_spec("triton") is not None


def attention_options(q: Tensor, kv: Tensor, softcap: float) -> dict[str, Any]:
    """The constants that both attention programs are compiled for."""
    (_, heads, dim), (_, kv_heads, width) = q.shape, kv.shape
    first = dim if dim < width else _block(width) // 2 if width > SMALLEST_BLOCK else width // 2
    blocks = _block(first) + _block(width - first)
    return {
        "KV_HEADS": kv_heads,
        "GROUP": heads // kv_heads,
        "A": first,
        "B": width - first,
        "LATENT": int(dim == width),
        "SOFTCAP": softcap,
        "BLOCK_HEADS": min(_block(heads // kv_heads), _block_within(SUMMED_VALUES // blocks), 64),
        "BLOCK_KEYS": min(_block_within(KEY_BLOCK_BYTES // (blocks * q.itemsize)), 64),
        "BLOCK_A": _block(first),
        "BLOCK_B": _block(width - first),
        "num_warps": 8 if blocks > 512 else 4,
        "num_stages": 2,
    }


def scoring_options(q: Tensor) -> dict[str, Any]:
    keys = min(_block_within(2 * KEY_BLOCK_BYTES // (_block(q.shape[2]) * q.itemsize)), 128)
    return {
        "HEADS": q.shape[1],
        "DIM": q.shape[2],
        "BLOCK_QUERIES": _block(keys // 2),
        "BLOCK_KEYS": keys,
        "BLOCK_DIM": _block(q.shape[2]),
        "num_warps": 8,
        "num_stages": 2,
    }


def _block(size: int) -> int:
    """The smallest block that holds so many."""
    return max(1 << (size - 1).bit_length(), SMALLEST_BLOCK)


def _block_within(size: int) -> int:
    return _block(size // 2 + 1)


def _launch_attention(program: Any, q: Tensor, kv: Tensor, softcap: float, slabs: int, *arguments: Any) -> None:
    options = attention_options(q, kv, softcap)
    with torch.cuda.device_of(q):
        program[len(q) * -(-options["GROUP"] // options["BLOCK_HEADS"]), slabs, kv.shape[1]](*arguments, **options)


@torch.library.custom_op("sp_train::indexed_forward", mutates_args=())
def indexed_forward(q: Tensor, kv: Tensor, indices: Tensor, scale: float, softcap: float) -> tuple[Tensor, Tensor]:
    from sp_train.kernels.indexed.programs import attention_forward

    out, lse = _empty_outputs(q, kv)
    _launch_attention(attention_forward, q, kv, softcap, 1, q, kv, indices, out, lse, scale, indices.shape[1])
    return out, lse


@torch.library.custom_op("sp_train::indexed_backward", mutates_args=("dq", "dkv"))
def indexed_backward(
    dout: Tensor,
    q: Tensor,
    kv: Tensor,
    out: Tensor,
    lse: Tensor,
    indices: Tensor,
    edges: Tensor,
    dq: Tensor,
    dkv: Tensor,
    scale: float,
    softcap: float,
) -> None:
    from sp_train.kernels.indexed.programs import attention_backward

    arguments = dout, q, kv, out, lse, indices, edges, dq, dkv, scale, indices.shape[1]
    _launch_attention(attention_backward, q, kv, softcap, edges.shape[1] - 1, *arguments)


@torch.library.custom_op("sp_train::indexer_scores", mutates_args=())
def fused_scores(q: Tensor, k: Tensor, weights: Tensor, bounds: Tensor, first_key: int) -> Tensor:
    """As `scoring.plain_scores`, on contiguous tensors."""
    from sp_train.kernels.indexed.programs import indexer_scores

    out, options = _empty_scores(q, k), scoring_options(q)
    blocks = -(-len(q) // options["BLOCK_QUERIES"]) * -(-len(k) // options["BLOCK_KEYS"])
    with torch.cuda.device_of(q):
        indexer_scores[(blocks,)](q, k, weights, bounds, out, len(q), len(k), first_key, bounds.shape[1], **options)
    return out


def _empty_outputs(q: Tensor, kv: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(*q.shape[:2], value_dim(q, kv)), q.new_empty(q.shape[:2], dtype=torch.float32)


def _empty_scores(q: Tensor, k: Tensor, *_: Any) -> Tensor:
    return q.new_empty(q.shape[0], k.shape[0], dtype=torch.float32)


indexed_forward.register_fake(_empty_outputs)
indexed_backward.register_fake(lambda *_: None)
fused_scores.register_fake(_empty_scores)
