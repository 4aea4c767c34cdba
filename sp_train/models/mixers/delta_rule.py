"""The gated delta rule, with a decay for each head, and Kimi's (KDA), with one for each channel of the keys."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from sp_train.models.mixers.layer import MixerCall, shard_mixer
from sp_train.models.mixers.recurrence import Operands, Scan

GATED_DELTA_RULE, KIMI_DELTA_RULE = "torch_chunk_gated_delta_rule", "chunk_kimi_delta_attention"
CHUNK_SIZE = 64  # transformers' default for both


def shard_delta_rule(name: str, module: nn.Module) -> None:
    shard_mixer(module, {name: partial(_rule, name)})


def _rule(
    name: str,
    call: MixerCall,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    rule = partial(call.own(name), use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel)

    def run(tensors: Sequence[Tensor], state: Tensor | None, **options: Any) -> tuple[Tensor, Tensor | None]:
        q, k, v, g, beta = tensors
        return rule(q, k, v, g=g, beta=beta, initial_state=state, output_final_state=state is not None, **options)

    kernel = Scan(run, lambda order, device: {"cu_seqlens": order.borders.on(device)}, CHUNK_SIZE)
    query, key, value, g, beta = map(call.rows, (query, key, value, g, beta))
    return call.recur(kernel, Operands(keys=(query, key), values=value, gates=(g, beta))), None
