"""A batch's way into a context-parallel model, and its loss's way out."""

import inspect
from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from megatron.core import package_info, parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from sp_train.arguments import ArgumentError, read_cu_seqlens, require
from sp_train.comm.agreement import disagreement
from sp_train.comm.collectives import all_reduce
from sp_train.comm.groups import Group
from sp_train.errors import BatchMismatchError
from sp_train.megatron.config import SEES_AHEAD
from sp_train.megatron.zigzag import ZigzagShards

PER_TOKEN = ("tokens", "labels", "loss_mask", "position_ids")
BEFORE_0_13 = (package_info.MAJOR, package_info.MINOR) < (0, 13)
TAKES_PADDING_MASK = "padding_mask" in inspect.signature(GPTModel.forward).parameters


def split_batch(
    batch: Mapping[str, Any], config: TransformerConfig, *, group: dist.ProcessGroup | None = None
) -> dict[str, Any]:
    """This rank's tokens of a batch that all context-parallel ranks hold, padded as Megatron needs.

    Args:
        batch: `[batch, tokens]` tensors: `tokens`, `labels` (already shifted), and maybe `loss_mask` and
            `position_ids`. A packed batch is one row, with `cu_seqlens`. A plain one may have an `attention_mask`,
            `[batch or 1, 1, tokens, tokens]`, in which true hides a key.
        config: The model's.
        group: The context-parallel process group. By default, Megatron's.

    Returns:
        Those four as `[batch, local tokens]`, `attention_mask` and `packed_seq_params`. For a model with experts,
        also the `padding_mask` that its routers take. Other entries are passed on as they are.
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
    real = read_cu_seqlens('batch["cu_seqlens"]', packed := batch.get("cu_seqlens")) or (0, tokens.shape[1])
    if packed is not None and (len(tokens), real[-1]) != (1, tokens.shape[1]):
        raise ArgumentError(f'batch["cu_seqlens"] ends at {real[-1]}, so tokens must be [1, {real[-1]}].')

    # Megatron's own sequence parallelism cuts a rank's tokens again, among the tensor-parallel ranks.
    multiple = 2 * ranks.size if ranks.size > 1 else 1
    multiple *= config.tensor_model_parallel_size if config.sequence_parallel else 1
    lengths = [end - start for start, end in pairwise(real)]
    padded = tuple(accumulate((-(-length // multiple) * multiple for length in lengths), initial=0))
    if padded != real:
        _check_padding(
            config, real[-1], padded[-1], multiple, packed is not None, batch.get("attention_mask") is not None
        )
    shards = ZigzagShards(1, real, padded, ranks.size)
    row, mine = shards.unpadded(), shards.columns(ranks.rank)

    def spread(x: Tensor, fill: bool = False) -> Tensor:
        return x.new_full((*x.shape[:-1], padded[-1]), fill).index_copy_(-1, row.flat_index.to(x.device), x)

    whole = _with_defaults(batch, tokens, torch.arange(len(row)) - row.per_token(row.cu_seqlens[:-1]))
    local = {name: value for name, value in batch.items() if name != "cu_seqlens"}
    for name, x in whole.items():
        fits = isinstance(x, Tensor) and x.shape[-2:] == tokens.shape
        require(fits, f'batch["{name}"]', x, f"of the shape of tokens, {list(tokens.shape)}")
        local[name] = spread(x)[..., mine]
    if config.num_moe_experts and TAKES_PADDING_MASK:
        given = batch.get("padding_mask")
        padding = torch.zeros_like(tokens, dtype=torch.bool) if given is None else given
        local["padding_mask"] = spread(padding, True)[..., mine]
    if (mask := local.setdefault("attention_mask", None)) is not None:
        fits = packed is None and mask.dtype == torch.bool and mask.shape[1:] == (1, real[-1], real[-1])
        require(fits, 'batch["attention_mask"]', mask, "None, or without cu_seqlens a boolean [batch, 1, n, n] mask")
        local["attention_mask"] = spread(spread(mask.mT, True)[..., mine].mT, True)
    local["packed_seq_params"] = None if packed is None else _packed_params(real, padded, tokens.device)
    return local


def token_loss(
    losses: Tensor, loss_mask: Tensor, config: TransformerConfig, *, group: dist.ProcessGroup | None = None
) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """What Megatron's schedule wants from a loss function, such that the step's loss is the mean over its tokens.

    Args:
        losses: `[batch, local tokens]`, as the model returns them.
        loss_mask: `[batch, local tokens]`, from `split_batch`.
        config: The model's.
        group: The context-parallel process group. By default, Megatron's.

    Returns:
        The sum of the losses, the number of tokens, and a report whose `"lm loss"` is this rank's `[sum, tokens]`.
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
    if BEFORE_0_13:  # these add up the counts over data-parallel ranks only
        count = all_reduce(count, _context_group(group))
    return total, count, report


def _check_padding(
    config: TransformerConfig, tokens: int, padded: int, multiple: int, packed: bool, masked: bool
) -> None:
    """Refuses the settings under which Megatron would not expect the padding, or would take it for tokens."""

    def refuse(problem: str, fix: str) -> NoReturn:
        raise ArgumentError(
            f"split_batch pads {tokens} tokens to {padded}, but {problem}. "
            f"{fix}, or make each sequence a multiple of {multiple} tokens long."
        )

    if SEES_AHEAD in vars(config) and not (packed or masked):
        refuse("the model's attention is not causal, and would see the padding", "Pass cu_seqlens or an attention_mask")
    if config.pipeline_model_parallel_size > 1 and not config.variable_seq_lengths:
        refuse("the next pipeline stage expects seq_length", "Set variable_seq_lengths=True in the TransformerConfig")
    if packed and config.multi_latent_attention and BEFORE_0_13:
        refuse("this megatron-core's latent attention takes no padding between documents", "Upgrade it")
    if not config.num_moe_experts:
        return
    gathers_rows = config.moe_token_dispatcher_type == "allgather" and config.expert_model_parallel_size > 1
    if packed and gathers_rows and parallel_state.get_data_parallel_world_size() > 1:
        refuse("the experts' dispatcher needs equally many on all ranks", 'Set moe_token_dispatcher_type="alltoall"')
    if config.moe_expert_capacity_factor is not None:
        refuse("the padding would use up the experts' capacity", "Leave out moe_expert_capacity_factor")
    coefficients = config.moe_aux_loss_coeff, config.moe_z_loss_coeff, config.moe_router_enable_expert_bias
    if any(coefficients) and not TAKES_PADDING_MASK:
        refuse("this megatron-core would balance the experts over the padding too", "Upgrade it")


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
