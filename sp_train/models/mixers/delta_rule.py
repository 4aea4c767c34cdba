"""The gated delta rule, with a decay for each head, and Kimi's (KDA), with one for each channel of the keys."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sp_train.models.hooks.keywords import refuse_unread
from sp_train.models.mixers.layer import MixerCall, shard_mixer
from sp_train.models.mixers.recurrence import Operands, Scan
from sp_train.models.mixers.schedule import Level

GATED_DELTA_RULE, KIMI_DELTA_RULE = "torch_chunk_gated_delta_rule", "chunk_kimi_delta_attention"
CHUNK_SIZE = 64  # transformers' default for both


def shard_delta_rule(name: str, module: nn.Module) -> None:
    shard_mixer(module, {name: _rule})


def _rule(
    call: MixerCall,
    own: Callable[..., tuple[Tensor, Tensor | None]],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    output_final_state: bool = False,  # False, since the mixer is handed no cache
    use_qk_l2norm_in_kernel: bool = False,
    **unread: Any,
) -> tuple[Tensor, None]:
    refuse_unread(call.module, unread)

    def run(
        tensors: Sequence[Tensor], state: Tensor | None, ends: bool, **options: Any
    ) -> tuple[Tensor, Tensor | None]:
        q, k, v, g, beta = tensors
        options["use_qk_l2norm_in_kernel"] = use_qk_l2norm_in_kernel
        return own(q, k, v, g=g, beta=beta, initial_state=state, output_final_state=ends, **options)

    query, key, value, g, beta = map(call.rows, (query, key, value, g, beta))
    return call.recur(Scan(run, _packing, CHUNK_SIZE), Operands(keys=(query, key), values=value, gates=(g, beta))), None


def _packing(level: Level, device: torch.device) -> dict[str, Tensor]:
    """flash-linear-attention takes a state for each segment. Without the host's copy it would wait for the device."""
    return {"cu_seqlens": level.cu_seqlens.on(device), "cu_seqlens_cpu": level.cu_seqlens.index}
