"""A `core_attention` for Megatron-Core: what Transformer Engine's does under context parallelism."""

import inspect
from itertools import pairwise
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from sp_train.comm.collectives import all_gather
from sp_train.comm.device import current_device
from sp_train.comm.groups import Group
from sp_train.errors import suggest
from sp_train.kernels import Scores
from sp_train.layout.cost import ACCELERATOR, CPU
from sp_train.layout.ranges import Ranges
from sp_train.megatron.zigzag import Documents, Geometry, prepare, prepare_once
from sp_train.operator.arguments import ArgumentError, borders, require
from sp_train.strategies.function import attend

COMM_TYPES = ("p2p", "all_gather", "a2a", "a2a+p2p")
NEED_THE_SCORES = ("qk_clip", "log_max_attention_logit")


class CoreAttention(MegatronModule):
    def __init__(
        self,
        config: Any,
        layer_number: int,
        attn_mask_type: Any,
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
        self.window = _window(config, layer_number)
        self.comm_type = cp_comm_type or "p2p"
        groups = pg_collection or model_comm_pgs
        handle = parallel_state.get_context_parallel_group() if groups is None else groups.cp
        self.group = Group.of(handle)
        _check_config(config, self.comm_type, self.group.size)

        kind, heads = getattr(config, "softmax_type", "vanilla"), config.num_attention_heads
        offset = torch.zeros(heads // config.tensor_model_parallel_size, dtype=config.params_dtype)
        offset = offset.to(current_device())
        if kind == "learnable":
            self.softmax_offset = torch.nn.Parameter(offset)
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
        attn_mask_type: Any = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: Any = None,
    ) -> Tensor:
        """`[local tokens, batch, heads, dim]` -> `[local tokens, batch, heads * dim]`. Packed tensors have no batch."""
        require(attention_bias is None, "attention_bias", attention_bias, "None, as for Megatron's own attention")
        packed, group = packed_seq_params, self.group
        if getattr(packed, "cp_group", None) is not None:
            group = Group.of(packed.cp_group)
        elif getattr(packed, "local_cp_size", None) == 1:
            group = Group(index=torch.distributed.get_rank())
        if packed is not None:
            require(packed.qkv_format == "thd", "packed_seq_params.qkv_format", packed.qkv_format, '"thd"')
            require(query.ndim == 3, "A packed batch", query, "one row, so that the query is [tokens, heads, dim]")
            require(attention_mask is None, "attention_mask", attention_mask, "None beside packed_seq_params")

        left, right = self.window
        causal = "causal" in (attn_mask_type or self.attn_mask_type).name
        fetch, head_degree = self._layout(group.size)
        geometry = Geometry(
            batch=1 if packed is not None else query.shape[1],
            queries=_documents(len(query), packed, "q", group.size),
            keys=_documents(len(key), packed, "kv", group.size),
            window=(left, 0 if causal else right),
            shape=(query.shape[-2], key.shape[-2], query.shape[-1], query.element_size()),
            size=group.size,
            rank=group.rank,
            hardware=CPU if query.device.type == "cpu" else ACCELERATOR,
            fetch=fetch,
            head_degree=head_degree,
        )
        if attention_mask is None:
            plan, q_rows, k_rows = prepare_once(geometry)
        else:
            plan, q_rows, k_rows = prepare(geometry, _mask_ranges(attention_mask, geometry, group))

        q, k, v = (rows.take(x.flatten(0, -3)) for rows, x in ((q_rows, query), (k_rows, key), (k_rows, value)))
        # Query-key layer scaling divides the scores only to multiply them again in the softmax, so it is left out.
        scale = q.shape[2] ** -0.5 if self.softmax_scale is None else self.softmax_scale
        dropout, deterministic = self.dropout if self.training else 0.0, self.config.deterministic_mode
        scores = Scores(scale, dropout=dropout, deterministic=deterministic)
        out = attend(q, k, v, plan, group, scores, sinks=self.softmax_offset, kernel=self.kernel).flatten(1)
        return q_rows.spread(out, query.shape[:-2].numel()).unflatten(0, query.shape[:-2])

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: tuple = (), metadata: dict | None = None) -> dict:
        """Learned sinks are split over the tensor-parallel ranks, as the heads are."""
        state = self.state_dict(prefix="", keep_vars=True)
        return make_sharded_tensors_for_checkpoint(state, prefix, {"softmax_offset": 0}, sharded_offsets)

    def _layout(self, size: int) -> tuple[str, int]:
        """How keys are fetched, and among how many ranks tokens are traded for heads."""
        if self.comm_type == "a2a+p2p" and size == self.group.size:
            return "ring", self.config.hierarchical_context_parallel_sizes[0]
        return "allgather" if self.comm_type == "all_gather" else "ring", size if self.comm_type == "a2a" else 1


def _check_config(config: Any, comm_type: str, size: int) -> None:
    if comm_type not in COMM_TYPES:
        raise ArgumentError(f"cp_comm_type={comm_type!r} is unknown.{suggest(comm_type, COMM_TYPES)}")
    wanted = f"{size}, the size of the context-parallel group that Megatron has built"
    require(config.context_parallel_size == size, "context_parallel_size", config.context_parallel_size, wanted)
    if comm_type == "a2a+p2p":
        sizes = config.hierarchical_context_parallel_sizes
        wanted = f'[a2a ranks, p2p ranks] with a product of {size}, for cp_comm_type="a2a+p2p"'
        fits = sizes is not None and len(sizes) == 2 and sizes[0] * sizes[1] == size
        require(fits, "hierarchical_context_parallel_sizes", sizes, wanted)
    for name in NEED_THE_SCORES:
        require(not getattr(config, name, False), name, True, "False: no rank ever holds the attention scores")
    if getattr(config, "mtp_num_layers", None) and size > 1:
        from megatron.core.transformer.multi_token_prediction import roll_tensor

        across_ranks = "cp_group" in inspect.signature(roll_tensor).parameters
        wanted = "None with this megatron-core, which shifts the labels within each rank's tokens. Or upgrade it"
        require(across_ranks, "mtp_num_layers", config.mtp_num_layers, wanted)
    order = getattr(config, "attention_cp_layout", "zigzag")
    require(order != "contiguous", "attention_cp_layout", order, "left at Megatron's zigzag order")


def _window(config: Any, layer_number: int) -> tuple[int | None, int | None]:
    skip = getattr(config, "window_attn_skip_freq", None)
    windowed = skip is None or (layer_number % skip if isinstance(skip, int) else skip[layer_number - 1])
    left, right = config.window_size if config.window_size and windowed else (-1, -1)
    return None if left < 0 else left, None if right < 0 else right


def _documents(local: int, packed: Any, side: str, size: int) -> Documents:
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
    return Documents(real, padded)


_read: WeakTensorKeyDictionary = WeakTensorKeyDictionary()


def _on_host(name: str, cu_seqlens: Tensor) -> tuple[int, ...]:
    """Reading a tensor waits for the device, so only the first layer of a micro-batch does."""
    require(isinstance(cu_seqlens, Tensor), name, cu_seqlens, "a tensor")
    version = 0 if cu_seqlens.is_inference() else cu_seqlens._version
    if cu_seqlens not in _read or _read[cu_seqlens][0] != version:
        _read[cu_seqlens] = version, borders(name, cu_seqlens)
    return _read[cu_seqlens][1]


def _mask_ranges(hidden: Tensor, geometry: Geometry, group: Group) -> Ranges:
    """Key ranges from Megatron's `[batch or 1, 1, local queries, all keys]` mask, in which true hides a key."""
    batch, keys, local = geometry.batch, geometry.keys.real[-1], geometry.queries.real[-1] // group.size
    fits = isinstance(hidden, Tensor) and hidden.dtype == torch.bool and hidden.shape[1:] == (1, local, keys)
    require(fits, "attention_mask", hidden, f"None, or boolean and of shape [{batch} or 1, 1, {local}, {keys}]")
    seen = ~hidden[:, 0]
    lo, count = seen.byte().argmax(2), seen.sum(2)
    broken = (seen[..., 1:] & ~seen[..., :-1]).sum(2) + seen[..., 0] > 1
    mine = torch.stack([lo, count, broken], dim=2).int().expand(batch, -1, -1).transpose(0, 1).flatten(0, 1)
    rows = all_gather(mine, [len(mine)] * group.size, group).cpu().long()
    lo, count, broken = rows[torch.cat(geometry.queries.positions(batch, group.size)).argsort()].unbind(1)
    if broken.any():
        raise ArgumentError(
            "attention_mask must show each query one unbroken run of keys, as causal and packed masks do."
        )
    lo = lo + torch.arange(batch).repeat_interleave(local * group.size) * keys
    return Ranges(lo, lo + count)
