"""A `core_attention` for Megatron-Core: what Transformer Engine's does under context parallelism."""

from itertools import pairwise
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from sp_train.arguments import ArgumentError, read_cu_seqlens, require
from sp_train.batch.presharded import AttentionSetup
from sp_train.comm.collectives import all_gather
from sp_train.comm.groups import Group
from sp_train.compat.autograd import version_of
from sp_train.kernels import Scores
from sp_train.layout.ranges import Ranges
from sp_train.megatron.config import SEES_AHEAD, check_config, window_of
from sp_train.megatron.zigzag import ZigzagShards, plan_zigzag, plan_zigzag_once
from sp_train.strategies.function import attend


class CoreAttention(MegatronModule):
    def __init__(
        self,
        config: TransformerConfig,
        layer_number: int,
        attn_mask_type: AttnMaskType,
        attention_type: str,
        attention_dropout: float | None = None,
        softmax_scale: float | None = None,
        cp_comm_type: str | None = None,
        pg_collection: Any = None,
        model_comm_pgs: Any = None,  # the name of `pg_collection` in 0.13 and 0.14
        k_channels: int | None = None,  # latent attention passes these two, but the tensors tell as much
        v_channels: int | None = None,
        kernel: str = "auto",
    ) -> None:
        super().__init__(config=config)
        self.attn_mask_type, self.softmax_scale, self.kernel = attn_mask_type, softmax_scale, kernel
        self.dropout = config.attention_dropout if attention_dropout is None else attention_dropout
        self.window, self.softcap = window_of(config, layer_number), getattr(config, "attn_logit_softcapping", None)
        if "causal" not in attn_mask_type.name:
            vars(config)[SEES_AHEAD] = True
        self.comm_type = cp_comm_type or "p2p"
        groups = pg_collection or model_comm_pgs
        handle = parallel_state.get_context_parallel_group() if groups is None else groups.cp
        self.group = Group() if handle is None else Group.of(handle)
        check_config(config, self.comm_type, self.group.size)

        kind, heads = getattr(config, "softmax_type", "vanilla"), config.num_attention_heads
        offset = torch.zeros(heads // config.tensor_model_parallel_size, dtype=config.params_dtype)
        offset = offset if config.use_cpu_initialization else offset.to(torch.cuda.current_device())
        if kind == "learnable":
            self.softmax_offset = torch.nn.Parameter(offset)
            # Or gradient clipping would count the sinks of one tensor-parallel rank only.
            tensor_parallel.set_tensor_model_parallel_attributes(self.softmax_offset, True, 0, 1)
            if config.perform_initialization:
                config.init_method(self.softmax_offset)
        else:
            self.register_buffer("softmax_offset", None if kind == "vanilla" else offset, persistent=False)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        attn_mask_type: AttnMaskType | None = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: PackedSeqParams | None = None,
    ) -> Tensor:
        """`[local tokens, batch, heads, dim]` -> `[local tokens, batch, heads * dim]`. Packed tensors have no batch."""
        require(attention_bias is None, "attention_bias", attention_bias, "None, as for Megatron's own attention")
        packed, group = packed_seq_params, self.group
        if (handle := getattr(packed, "cp_group", None)) is not None:
            group = Group.of(handle)
        elif getattr(packed, "local_cp_size", None) == 1:
            group = Group(index=torch.distributed.get_rank())
        if packed is not None:
            require(packed.qkv_format == "thd", "packed_seq_params.qkv_format", packed.qkv_format, '"thd"')
            require(query.ndim == 3, "A packed batch", query, "one row, so that the query is [tokens, heads, dim]")
            require(attention_mask is None, "attention_mask", attention_mask, "None beside packed_seq_params")

        left, right = self.window
        causal = "causal" in (attn_mask_type or self.attn_mask_type).name
        window, batch = (left, 0 if causal else right), 1 if packed is not None else query.shape[1]
        queries, keys = (_shards(batch, len(x), packed, side, group.size) for x, side in ((query, "q"), (key, "kv")))
        setup = AttentionSetup.of(query, key, group, *self._layout(group.size))
        if attention_mask is None:
            held = plan_zigzag_once(queries, keys, window, setup)
        else:
            held = plan_zigzag(queries, keys, window, setup, _mask_ranges(attention_mask, queries, keys, group))

        q_rows, k_rows = held.queries.rows, held.keys.rows
        q, k, v = (rows.take(x.flatten(0, -3)) for rows, x in ((q_rows, query), (k_rows, key), (k_rows, value)))
        # Query-key layer scaling divides the scores only to multiply them again in the softmax, so it is left out.
        scale = q.shape[2] ** -0.5 if self.softmax_scale is None else self.softmax_scale
        dropout, deterministic = self.dropout if self.training else 0.0, self.config.deterministic_mode
        scores = Scores(scale, self.softcap, dropout=dropout, deterministic=deterministic)
        sinks = None if self.softmax_offset is None else self.softmax_offset.to(q.device)
        out = attend(q, k, v, held.plan, group, scores, sinks=sinks, kernel=self.kernel).flatten(1)
        return q_rows.spread(out, query.shape[:-2].numel()).unflatten(0, query.shape[:-2])

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: tuple = (), metadata: dict | None = None) -> dict:
        """Learned sinks are split over the tensor-parallel ranks, as the heads are."""
        state = self.state_dict(prefix="", keep_vars=True)
        return make_sharded_tensors_for_checkpoint(state, prefix, {"softmax_offset": 0}, sharded_offsets)

    def _layout(self, size: int) -> tuple[str, int]:
        """The strategy that exchanges keys, and how many ranks run Ulysses."""
        if self.comm_type == "a2a+p2p" and size == self.group.size:
            return "ring", self.config.hierarchical_context_parallel_sizes[0]
        return "allgather" if self.comm_type == "all_gather" else "ring", size if self.comm_type == "a2a" else 1


def _shards(batch: int, local: int, packed: PackedSeqParams | None, side: str, size: int) -> ZigzagShards:
    name, total, multiple = f"packed_seq_params.cu_seqlens_{side}", local * size, 2 * size if size > 1 else 1
    real: tuple[int, ...] = (0, total)
    padded = real
    if packed is not None:
        real = padded = _on_host(name, getattr(packed, f"cu_seqlens_{side}"))
        if (with_padding := getattr(packed, f"cu_seqlens_{side}_padded")) is not None:
            padded = _on_host(f"{name}_padded", with_padding)
    real_lengths, lengths = ([end - start for start, end in pairwise(cu)] for cu in (real, padded))
    if padded[-1] != total or any(length % multiple for length in lengths):
        raise ArgumentError(
            f"The {size} context-parallel ranks hold {total} tokens, in sequences that must each be padded to a "
            f"multiple of {multiple}. Got the lengths {str(lengths)[:200]}. sp_train.megatron.split_batch does this."
        )
    fits = len(real) == len(padded) and all(n <= room for n, room in zip(real_lengths, lengths, strict=True))
    require(fits, name, real, f"the borders of documents that fit into {name}_padded")
    return ZigzagShards(batch, real, padded, size)


_read: WeakTensorKeyDictionary = WeakTensorKeyDictionary()


def _on_host(name: str, cu_seqlens: Tensor) -> tuple[int, ...]:
    """Reading a tensor waits for the device, so only the first layer of a micro-batch does."""
    require(isinstance(cu_seqlens, Tensor), name, cu_seqlens, "a tensor")
    version = version_of(cu_seqlens)
    if cu_seqlens not in _read or _read[cu_seqlens][0] != version:
        _read[cu_seqlens] = version, read_cu_seqlens(name, cu_seqlens)
    return _read[cu_seqlens][1]


def _mask_ranges(hidden: Tensor, q_shards: ZigzagShards, k_shards: ZigzagShards, group: Group) -> Ranges:
    """Key ranges from Megatron's `[batch or 1, 1, local queries, all keys]` mask, in which true hides a key."""
    batch, keys, local = q_shards.batch, k_shards.cu_seqlens[-1], q_shards.cu_seqlens[-1] // group.size
    fits = isinstance(hidden, Tensor) and hidden.dtype == torch.bool and hidden.shape[1:] == (1, local, keys)
    require(fits, "attention_mask", hidden, f"None, or boolean and of shape [{batch} or 1, 1, {local}, {keys}]")
    seen = ~hidden[:, 0]
    lo, count = seen.byte().argmax(2), seen.sum(2)
    broken = (seen[..., 1:] & ~seen[..., :-1]).sum(2) + seen[..., 0] > 1
    mine = torch.stack([lo, count, broken], dim=2).int().expand(batch, -1, -1).transpose(0, 1).flatten(0, 1)
    rows = all_gather(mine, [len(mine)] * group.size, group).cpu().long()
    lo, count, broken = rows[torch.cat(q_shards.held()).argsort()].unbind(1)
    if broken.any():
        raise ArgumentError(
            "attention_mask must show each query one unbroken run of keys, as causal and packed masks do."
        )
    lo = lo + torch.arange(batch).repeat_interleave(local * group.size) * keys
    return Ranges(lo, lo + count)
