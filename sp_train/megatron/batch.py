"""A batch's way into a context-parallel model, and its loss's way out."""

from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import package_info, parallel_state
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from sp_train.comm.agreement import disagreement
from sp_train.comm.collectives import all_reduce
from sp_train.comm.groups import Group
from sp_train.errors import BatchMismatchError
from sp_train.layout.ranges import Ranges
from sp_train.megatron.zigzag import zigzag
from sp_train.operator.arguments import ArgumentError, borders, require

PER_TOKEN = ("tokens", "labels", "loss_mask", "position_ids")


def split_batch(batch: Mapping[str, Any], config: Any, *, group: dist.ProcessGroup | None = None) -> dict[str, Any]:
    """This rank's tokens of a batch that all context-parallel ranks hold, padded as Megatron needs.

    `batch` has `[batch, tokens]` tensors: `tokens`, `labels` (already shifted), and maybe `loss_mask` and
    `position_ids`. A packed batch is one row, with `cu_seqlens`. The result has all four, `attention_mask` and
    `packed_seq_params`. Other entries are passed on as they are.
    """
    ranks = _context_group(group)
    if difference := disagreement(batch, ranks):
        raise BatchMismatchError(
            f"All context-parallel ranks must be handed the same whole batch, but {difference}. "
            "Shard the data by parallel_state.get_data_parallel_rank()."
        )
    tokens = batch.get("tokens")
    require(isinstance(tokens, Tensor) and tokens.ndim == 2, 'batch["tokens"]', tokens, "a [batch, tokens] tensor")
    assert tokens is not None
    real = borders('batch["cu_seqlens"]', packed := batch.get("cu_seqlens")) or (0, tokens.shape[1])
    if packed is not None and (len(tokens), real[-1]) != (1, tokens.shape[1]):
        raise ArgumentError(f'batch["cu_seqlens"] ends at {real[-1]}, so tokens must be [1, {real[-1]}].')

    # Megatron's own sequence parallelism cuts a rank's tokens again, among the tensor-parallel ranks.
    multiple = 2 * ranks.size if ranks.size > 1 else 1
    multiple *= config.tensor_model_parallel_size if config.sequence_parallel else 1
    lengths = [end - start for start, end in pairwise(real)]
    padded = tuple(accumulate((-(-length // multiple) * multiple for length in lengths), initial=0))
    starts = torch.tensor(padded[:-1])
    slots = Ranges(starts, starts + torch.tensor(lengths)).flatten()
    mine = zigzag(padded, ranks.size, ranks.rank)

    def spread(x: Tensor, fill: bool = False) -> Tensor:
        return x.new_full((*x.shape[:-1], padded[-1]), fill).index_copy_(-1, slots.to(x.device), x)

    whole = _with_defaults(batch, tokens, Ranges(starts * 0, torch.tensor(lengths)).flatten())
    local = {name: value for name, value in batch.items() if name != "cu_seqlens"}
    for name, x in whole.items():
        fits = isinstance(x, Tensor) and x.shape[-2:] == tokens.shape
        require(fits, f'batch["{name}"]', x, f"of the shape of tokens, {list(tokens.shape)}")
        local[name] = spread(x)[..., mine]
    if (mask := local.setdefault("attention_mask", None)) is not None:
        fits = packed is None and mask.dtype == torch.bool and mask.shape[1:] == (1, real[-1], real[-1])
        require(fits, 'batch["attention_mask"]', mask, "None, or without cu_seqlens a boolean [batch, 1, n, n] mask")
        local["attention_mask"] = spread(spread(mask.mT, True)[..., mine].mT, True)
    local["packed_seq_params"] = None if packed is None else _packed_params(real, padded, tokens.device)
    return local


def token_loss(
    losses: Tensor, loss_mask: Tensor, config: Any, *, group: dist.ProcessGroup | None = None
) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """What Megatron's schedule wants from a loss function, such that the step's loss is the mean over its tokens.

    The report's `"lm loss"` is this rank's `[sum of losses, tokens]`.
    """
    if not config.calculate_per_token_loss:
        raise ArgumentError(
            "Set calculate_per_token_loss=True in the TransformerConfig. Without it Megatron divides each rank's loss "
            "by that rank's own token count, which is wrong whenever the counts differ."
        )
    if losses.requires_grad and config.finalize_model_grads_func is None:
        raise ArgumentError(
            "Set config.finalize_model_grads_func = megatron.core.distributed.finalize_model_grads. "
            "It is what divides the gradients by the number of tokens."
        )
    require(losses.shape == loss_mask.shape, "loss_mask", loss_mask, f"of the losses' shape, {list(losses.shape)}")
    total, count = (losses.float() * loss_mask).sum(), loss_mask.count_nonzero().int()
    report = {"lm loss": torch.stack([total.detach(), count.float()])}
    if (package_info.MAJOR, package_info.MINOR) < (0, 13):  # these add up the counts over data-parallel ranks only
        count = all_reduce(count, _context_group(group))
    return total, count, report


def _context_group(group: dist.ProcessGroup | None) -> Group:
    return Group.of(parallel_state.get_context_parallel_group() if group is None else group)


def _with_defaults(batch: Mapping[str, Any], tokens: Tensor, positions: Tensor) -> dict[str, Tensor]:
    labels = batch.get("labels")
    whole = {
        "position_ids": positions.to(tokens.device).expand_as(tokens),
        "loss_mask": (labels >= 0 if isinstance(labels, Tensor) else torch.ones_like(tokens)).float(),
    }
    return whole | {name: batch[name] for name in PER_TOKEN if batch.get(name) is not None}


def _packed_params(real: tuple[int, ...], padded: tuple[int, ...], device: torch.device) -> PackedSeqParams:
    cu_seqlens, cu_padded = (torch.tensor(cu, dtype=torch.int32, device=device) for cu in (real, padded))
    longest = max(end - start for start, end in pairwise(padded))
    return PackedSeqParams(
        qkv_format="thd",
        cu_seqlens_q=cu_seqlens,
        cu_seqlens_kv=cu_seqlens,
        cu_seqlens_q_padded=cu_padded,
        cu_seqlens_kv_padded=cu_padded,
        max_seqlen_q=longest,
        max_seqlen_kv=longest,
    )
