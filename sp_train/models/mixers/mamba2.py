"""Mamba-2's scan. B and C are its keys, and each of their groups serves several heads."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from sp_train.models.mixers.layer import MixerCall, shard_mixer
from sp_train.models.mixers.recurrence import Operands, Scan

SCAN, FUSED, KERNEL = "mamba2_scan_forward", "mamba2_split_conv1d_scan_combined", "mamba2_chunk_scan"


def shard_mamba2(module: nn.Module) -> None:
    shard_mixer(module, {SCAN: _scan, FUSED: _decline})


def _decline(*_: Any, **__: Any) -> None:
    """The fused kernel leaves no room for an exchange between convolution and scan. Given None, the model runs both."""


def _scan(call: MixerCall, module: Any, x: Tensor, b: Tensor, c: Tensor, dt: Tensor, cache: None, **_: Any) -> Tensor:
    scan = partial(call.own(KERNEL), chunk_size=module.chunk_size, dt_softplus=True, dt_limit=module.time_step_limit)

    def run(tensors: Sequence[Tensor], state: Tensor | None, **options: Any) -> tuple[Tensor, Tensor | None]:
        b, c, x, dt, a, d, dt_bias = tensors
        options |= {"D": d, "dt_bias": dt_bias}
        if state is None:
            return scan(x, dt, a, b, c, **options), None
        output, end = scan(x, dt, a, b, c, initial_states=state.mT.contiguous(), return_final_states=True, **options)
        return output, end.mT

    if call.state:
        call.state.values_first = True
    kernel = Scan(run, lambda order, device: {"seq_idx": order.documents.on(device).int()[None]}, module.chunk_size)
    operands = Operands(
        keys=[call.rows(key).unflatten(1, (module.n_groups, module.ssm_state_size)) for key in (b, c)],
        values=call.rows(x).unflatten(1, (module.num_heads, module.head_dim)),
        gates=[call.rows(dt)],
        weights=[-module.A_log.float().exp(), module.D, module.dt_bias],
    )
    return call.recur(kernel, operands).flatten(2)
