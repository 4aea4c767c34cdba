"""Mamba-2's scan. B and C are its keys, and each of their groups serves several heads."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sp_train.models.hooks.keywords import refuse_unread
from sp_train.models.hooks.rebinding import own_forward
from sp_train.models.mixers.layer import MixerCall, shard_mixer
from sp_train.models.mixers.recurrence import Operands, Scan
from sp_train.models.mixers.schedule import Level

SCAN, FUSED, KERNEL = "mamba2_scan_forward", "mamba2_split_conv1d_scan_combined", "mamba2_chunk_scan"


def shard_mamba2(module: nn.Module) -> None:
    shard_mixer(module, {SCAN: _scan, FUSED: _decline}, optional=FUSED)


def _decline(*_: Any, **__: Any) -> None:
    """The fused kernel leaves no room for an exchange between convolution and scan. Given None, the model runs both."""


def _scan(
    call: MixerCall, own: object, module: Any, x: Tensor, b: Tensor, c: Tensor, dt: Tensor, cache: None, **unread: Any
) -> Tensor:
    refuse_unread(module, unread)
    scan = own_forward(module).__globals__[KERNEL]
    scan = partial(scan, chunk_size=module.chunk_size, dt_softplus=True, dt_limit=module.time_step_limit)

    def run(
        tensors: Sequence[Tensor], state: Tensor | None, ends: bool, **options: Any
    ) -> tuple[Tensor, Tensor | None]:
        b, c, x, dt, a, d, dt_bias = tensors
        options |= {"D": d, "dt_bias": dt_bias, "initial_states": None if state is None else state.mT.contiguous()}
        if not ends:
            return scan(x, dt, a, b, c, **options), None
        output, end = scan(x, dt, a, b, c, return_final_states=True, **options)
        return output, end.mT

    call.state.values_first = True
    operands = Operands(
        keys=[call.rows(key).unflatten(1, (module.n_groups, module.ssm_state_size)) for key in (b, c)],
        values=call.rows(x).unflatten(1, (module.num_heads, module.head_dim)),
        gates=[call.rows(dt)],
        weights=[-module.A_log.float().exp(), module.D, module.dt_bias],
    )
    return call.recur(Scan(run, _packing, module.chunk_size), operands).flatten(2)


def _packing(level: Level, device: torch.device) -> dict[str, Tensor] | None:
    """mamba-ssm takes and returns only one state for a packed row."""
    return None if level.has_states else {"seq_idx": level.segment_of_token.on(device)[None]}
