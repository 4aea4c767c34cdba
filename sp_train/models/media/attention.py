"""The attention of a tower that packs its frames and windows end to end: one fused kernel call for them all."""

from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from sp_train.kernels import Scores, varlen_attention
from sp_train.layout.segments import Segments
from sp_train.models.sharding import sharding_of

# All of a tower's layers are handed the same one or two `cu_seqlens`, so the host reads each once.
_segments: WeakTensorKeyDictionary = WeakTensorKeyDictionary()


def attention_options(backbone: nn.Module) -> dict[str, Any]:
    """What a tower has to pass on to `tower_attention`."""
    sharding = sharding_of(backbone)
    return {"deterministic": True} if sharding and sharding.settings.deterministic else {}


def tower_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    cu_seq_lens_q: Tensor,
    scaling: float,
    dropout: float = 0.0,
    deterministic: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    """From `[1, heads, patches, dim]` to `[1, patches, heads, dim]`. A patch sees all of its own segment."""
    if cu_seq_lens_q not in _segments:
        cu_seqlens = tuple(cu_seq_lens_q.tolist())
        _segments[cu_seq_lens_q] = Segments(cu_seqlens, cu_seqlens)
    q, k, v = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    scores = Scores(scaling, dropout=dropout, deterministic=deterministic)
    return varlen_attention(q, k, v, _segments[cu_seq_lens_q], scores)[None], None
