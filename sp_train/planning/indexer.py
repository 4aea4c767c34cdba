"""What indexed attention costs one rank: its time, the bytes that it receives, and its memory.

The model knows no indexer's choices, so it takes the worst: no two queries choose alike, and each chosen key comes from
memory. Only within a slab of the backward do keys stay in the cache, whatever was chosen.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from sp_train.kernels.indexed.contract import value_dim
from sp_train.kernels.indexed.fused import attention_options, backward_bytes, count_slabs
from sp_train.kernels.shapes import round_up
from sp_train.layout.cost import CPU, Hardware
from sp_train.memory.tiles import tile_tokens
from sp_train.models.hooks.rebinding import names_used
from sp_train.models.indexed.attention import ALIGNMENT, BUILD_MASK
from sp_train.models.indexed.indexer import is_indexer

# Round figures. The Triton programs use flash-attn 2's instructions, and not Hopper's own.
PRODUCT_SHARE = 0.6  # of the rate of dense attention
CACHE_SPEEDUP = 2.1  # of the L2 cache over memory
GATHER_PASSES = 3  # how many times as many bytes the PyTorch kernel moves, since it copies the keys
INDEX, FP32 = 4, 4  # bytes


@dataclass(frozen=True)
class IndexerShape:
    budget: int  # keys that a query attends to
    pool: int  # tokens that the indexer scores as one
    heads: int  # 0 in a layer that takes an earlier layer's choice
    dim: int


def indexer_of(attention: nn.Module, config: PreTrainedConfig) -> IndexerShape | None:
    """None for a module of dense attention."""
    if BUILD_MASK not in names_used(attention):
        return None

    def setting(*names: str, default: int) -> int:
        return next((getattr(config, name) for name in names if hasattr(config, name)), default)

    scores = any(map(is_indexer, attention.modules()))
    return IndexerShape(
        budget=setting("indexer_budget", "index_topk", default=2048),
        pool=setting("indexer_compress_ratio", "index_kpool", default=1),
        heads=setting("indexer_n_heads", "index_n_heads", default=64) if scores else 0,
        dim=setting("indexer_head_dim", "index_head_dim", default=128),
    )


class IndexedCost(NamedTuple):
    """Of one layer on one rank. Sizes are in bytes."""

    forward_seconds: float  # the indexer's included. Recomputation repeats them, unless attention is kept.
    backward_seconds: float
    forward_received: float
    backward_received: float
    kept: float  # the indices, which `keep_attention` keeps beside the output
    operands: float  # q and all ranks' keys and values, from the recomputation to the backward
    buffers: float  # at the peak, beside the operands, the output and its gradient


def indexed_cost(
    indexer: IndexerShape, q: Tensor, kv: Tensor, latent: int, hardware: Hardware, bandwidth: float, triton: bool = True
) -> IndexedCost:
    """For one document. Only the shapes and the dtype of the tensors count.

    Args:
        q: This rank's `[tokens, heads, dim]`.
        kv: All ranks' `[tokens, kv_heads, dim + value dim]`.
        latent: The width that those are expanded from, or 0.
        bandwidth: Bytes a second that a rank receives from its group.
        triton: Whether an accelerator runs the Triton kernels. If not, it is taken to gather.
    """
    (own, heads, _), tokens, size, query_bytes = q.shape, len(kv), q.itemsize, q.nbytes
    budget, tile = min(indexer.budget, tokens), tile_tokens(1, "cpu" if hardware is CPU else "cuda")
    at_once, projecting = own, 0.0  # queries in a kernel call, and the seconds into the latent's space and out of it
    if latent:
        width = round_up(latent + 1, ALIGNMENT)
        at_once = min(max(tile // (heads * width), 1), own)
        projecting = 2 * own * heads * width * kv.shape[2] / hardware.flops
        q, kv = q.new_empty(own, heads, width), q.new_empty(tokens, 1, width)

    triton = triton and hardware is not CPU
    passes, slabs = (1, count_slabs(q, kv, budget)) if triton else (GATHER_PASSES, 1)
    forward = passes * attention_seconds(q, kv, budget, None, hardware) + projecting
    backward = passes * attention_seconds(q, kv, budget, slabs, hardware)
    # The gradients of the keys and the queries, in fp32 and then narrow, and the sorted indices.
    buffers = (kv.numel() + q[:at_once].numel()) * (FP32 + size) + at_once * budget * INDEX
    if latent:  # backward runs the forward again
        backward += forward + 2 * projecting
        buffers += 3 * q[:at_once].nbytes + query_bytes

    gathered, indices = kv.nbytes, 0
    if indexer.heads:
        pools = tokens // indexer.pool
        scores = own * pools / 2
        stored = FP32 * (2 if triton else 4 * indexer.heads)  # PyTorch writes and reads each head's score twice
        forward += scores * (2 * indexer.heads * indexer.dim / hardware.flops + stored / hardware.memory_bandwidth)
        buffers = max(buffers, min(tile, own * pools) * FP32 + own * indexer.heads * indexer.dim * (FP32 + size))
        gathered, indices = gathered + pools * indexer.dim * size, own * budget * INDEX

    from_others = 1 - own / tokens
    return IndexedCost(
        forward_seconds=forward + gathered * from_others / bandwidth,
        backward_seconds=backward + kv.nbytes * from_others / bandwidth,
        forward_received=gathered * from_others,
        backward_received=kv.nbytes * from_others,
        kept=indices,
        operands=query_bytes + kv.nbytes,
        buffers=buffers,
    )


def shaped(*shape: int, dtype: torch.dtype) -> Tensor:
    """An argument of `indexed_cost`."""
    return torch.empty(shape, dtype=dtype, device="meta")


def attention_seconds(q: Tensor, kv: Tensor, budget: int, slabs: int | None, hardware: Hardware) -> float:
    """Of the Triton forward, or with a number of `slabs`, of its backward. Products, cache or memory set the pace."""
    options, pairs = attention_options(q, kv, 0.0), len(q) * budget
    head_blocks = -(-options["GROUP"] // options["BLOCK_HEADS"])  # each reads the keys again, the later ones from cache
    rows, widths = kv.shape[1] * head_blocks * options["BLOCK_HEADS"], q.shape[2] + value_dim(q, kv)
    flops = pairs * rows * widths * (5 if slabs else 2)
    key_bytes, query_bytes = (
        backward_bytes(q, kv) if slabs else (kv.nbytes // len(kv), q.shape[1] * widths * q.itemsize)
    )
    from_memory = (len(kv) if slabs and slabs > 1 else pairs) * key_bytes + len(q) * (slabs or 1) * query_bytes
    from_cache = pairs * head_blocks * key_bytes / CACHE_SPEEDUP
    return max(flops / (PRODUCT_SHARE * hardware.flops), max(from_memory, from_cache) / hardware.memory_bandwidth)
