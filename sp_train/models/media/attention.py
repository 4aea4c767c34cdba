"""The attention of a tower that packs its frames and windows end to end: one fused kernel call for them all.

The ranks can also share one large picture. Each then runs the tower's blocks on a run of its patches, and attends to
the keys of all. The patch embedding before the blocks and the merger after them run whole on every rank.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary
from transformers import GradientCheckpointingLayer

from sp_train.comm.collectives import all_gather
from sp_train.comm.groups import Group
from sp_train.compat.towers import can_use_varlen_attention, has_forward_pre_hook
from sp_train.errors import UnsupportedModelError
from sp_train.kernels import Scores, varlen_attention
from sp_train.layout.segments import Segments
from sp_train.models.sharding import sharding_of

# The keyword of a `PatchSplit`. Towers pass it on to their blocks and to attention, so a recomputation has it too.
PATCH_SPLIT = "sp_patch_split"

# All of a tower's layers are handed the same one or two `cu_seqlens`, so the host reads each once.
_segments: WeakTensorKeyDictionary = WeakTensorKeyDictionary()


@dataclass
class PatchSplit:
    group: Group
    patches: int
    keeps_attention: bool  # for a checkpointed block's recomputation, as the decoder's layers do
    reached_attention: bool = False  # some towers do not pass their keywords on
    has_ended: bool = False  # the tower's forward; any later call of a block is a recomputation
    _kept: dict[nn.Module, list[Tensor] | None] = field(default_factory=dict)

    def end(self) -> None:
        if not self.reached_attention:
            raise UnsupportedModelError("The tower does not pass its keywords on, so the ranks cannot share a picture.")
        self.has_ended = True

    def kept_for(self, attention: nn.Module) -> list[Tensor] | None:
        """Where its output is kept. One that the tower calls twice keeps none."""
        if self.keeps_attention and not self.has_ended:
            self._kept[attention] = None if attention in self._kept else []
        return self._kept.get(attention)

    @property
    def counts(self) -> list[int]:
        return [len(self.rows_of(rank)) for rank in range(self.group.size)]

    def rows_of(self, rank: int) -> range:
        return range(self.patches * rank // self.group.size, self.patches * (rank + 1) // self.group.size)

    def take(self, value: Any) -> Any:
        """This rank's rows of whatever has one for each patch."""
        if isinstance(value, tuple | list):
            return type(value)(map(self.take, value))
        dim = _patch_dim(value, self.patches)
        rows = self.rows_of(self.group.rank)
        return value if dim is None else value.narrow(dim, rows.start, len(rows))

    def gather(self, own: Tensor) -> Tensor:
        dim = _patch_dim(own, len(self.rows_of(self.group.rank))) or 0
        return all_gather(own.movedim(dim, 0).contiguous(), self.counts, self.group).movedim(0, dim)


def _patch_dim(value: Any, patches: int) -> int | None:
    if not isinstance(value, Tensor) or value.ndim < 2:
        return None
    return 0 if len(value) == patches else 1 if value.shape[:2] == (1, patches) else None


def hook_blocks(parts: Sequence[nn.Module], tapped: Sequence[int] | None) -> None:
    """`tapped` are the blocks whose outputs the tower reads besides the last one's. With None, it may read any."""
    for blocks in _stacks_in(parts):
        for number, block in enumerate(blocks):
            if not has_forward_pre_hook(block, _take_own_patches):
                block.register_forward_pre_hook(_take_own_patches, with_kwargs=True)
                if tapped is None or number in tapped or number == len(blocks) - 1:
                    block.register_forward_hook(_gather_patches, with_kwargs=True)


def can_split_patches(parts: Sequence[nn.Module]) -> bool:
    """Not if the user has chosen another attention for the tower."""
    hooked = [has_forward_pre_hook(block, _take_own_patches) for blocks in _stacks_in(parts) for block in blocks]
    return bool(hooked) and all(hooked) and can_use_varlen_attention(parts)


def _stacks_in(parts: Sequence[nn.Module]) -> list[list[nn.Module]]:
    """There may be several, as where peft keeps a trained copy of the tower. A block may be inside a wrapper."""
    lists = [module for part in parts for module in part.modules() if isinstance(module, nn.ModuleList)]
    stacks = [[x for x in modules.modules() if isinstance(x, GradientCheckpointingLayer)] for modules in lists]
    return [blocks for blocks in stacks if blocks]


def _take_own_patches(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
    split = kwargs.get(PATCH_SPLIT)
    return split and (split.take(args), {name: split.take(value) for name, value in kwargs.items()})


def _gather_patches(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], states: Tensor) -> Tensor | None:
    split = kwargs.get(PATCH_SPLIT)
    return split and split.gather(states)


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
    **options: Any,
) -> tuple[Tensor, None]:
    """From `[1, heads, patches, dim]` to `[1, patches, heads, dim]`. A patch sees all of its own segment."""
    split: PatchSplit | None = options.get(PATCH_SPLIT)
    q, k, v = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    if cu_seq_lens_q not in _segments:
        borders = tuple(cu_seq_lens_q.tolist())
        _segments[cu_seq_lens_q] = _segments_of(split.rows_of(split.group.rank) if split else range(len(q)), borders)
    segments, keys = _segments[cu_seq_lens_q]
    if split:
        split.reached_attention = True
        k, v = (states[keys] for states in split.gather(torch.stack([k, v], 1)).unbind(1))
    scores = Scores(scaling, dropout=dropout, deterministic=deterministic)
    kept = split.kept_for(module) if split and q.requires_grad else None
    return varlen_attention(q, k, v, segments, scores, kept=kept)[None], None


def _segments_of(queries: range, borders: tuple[int, ...]) -> tuple[Segments, slice]:
    """The segments that these queries lie in, and those segments' keys."""
    spanned = borders[bisect_right(borders, queries.start) - 1 : bisect_left(borders, queries.stop) + 1]
    cu_q = (0, *(border - queries.start for border in spanned[1:-1]), len(queries))
    return Segments(cu_q, tuple(border - spanned[0] for border in spanned)), slice(spanned[0], spanned[-1])
