"""Deals a batch's images and frames to the ranks, and sends each feature to the rank that holds its token.

A feature is known by the slot of the placeholder token that it takes the place of.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor, nn

from sp_train.batch.partition import Partition
from sp_train.batch.unpadded import UnpaddedBatch
from sp_train.comm.collectives import gather_integers
from sp_train.comm.groups import Group
from sp_train.comm.routing import route
from sp_train.errors import SequenceParallelError, UnsupportedModelError
from sp_train.layout.assignment import assign
from sp_train.models.context import Prefill, active_context
from sp_train.models.media.lockstep import needed_anywhere, tower_modules
from sp_train.models.media.towers import PIXELS, Inputs, Piece, Tower, levels_of
from sp_train.profiling import stage

VIDEO_TYPE = 2  # in mm_token_type_ids


@dataclass(frozen=True)
class Share:
    """What one rank has encoded, and what it knows of the group's features, which come modality by modality."""

    features: Tensor  # [own features, levels, hidden]
    holders: Tensor  # the rank that holds each of the group's
    counts: Mapping[str, int]  # of the group's, by modality


@dataclass(frozen=True)
class DividedMedia:
    towers: tuple[Tower, ...]
    stacked: tuple[str, ...] = ()  # the modalities whose features the model takes as a tensor, and not as a list
    one_placeholder: bool = False  # whether the image token stands for video too
    host_keys: tuple[str, ...] = (*PIXELS.values(), "pixel_attention_mask")

    def localize(self, backbone: Any, inputs: Inputs, partition: Partition) -> dict[str, Any]:
        known = [modality for tower in self.towers for modality in tower.modalities]
        own = [modality for modality in known if inputs.get(PIXELS[modality]) is not None]
        supplied = _supplied(inputs, known, own)
        encoded = list(
            compress(known, needed_anywhere([modality in own for modality in known], backbone, partition.group))
        )
        if not encoded and not supplied:
            return {}
        context = active_context()  # the tower runs for a prompt's first chunk only
        carried = context.mode.carried if context and isinstance(context.mode, Prefill) else {}
        if encoded and backbone not in carried:
            with stage("tower"):
                carried[backbone] = self._encode(backbone, inputs, partition.group, encoded)
        share = cast(Share | None, carried.get(backbone))

        # All ranks hand the model the same modalities, empty or not, so that they call the same modules.
        present = [*own, *supplied]
        marks = self._placeholders(backbone, inputs, [m for m in known if m in encoded or m in supplied], present)
        if any(mark.any() for modality, mark in marks.items() if modality not in present):
            # With no pixels, a placeholder is just text.
            marks = {modality: mark for modality, mark in marks.items() if modality in present}
        if not marks:
            assert share is not None
            tokens = partition.take(_tokens(inputs))
            embedded = backbone.get_input_embeddings()(tokens) if tokens.ndim == 2 else tokens
            return {"input_ids": None, "inputs_embeds": _depending_on(embedded, share.features)}

        marked = torch.stack(list(marks.values())).any(0)
        wanted = [
            flat_index[marked[flat_index]]
            for flat_index in (partition.flat_index[owned] for owned in partition.placement.owned)
        ]
        mine = wanted[partition.group.rank]
        if share is None or supplied:
            features = _select(supplied, marks, mine)
            features = _depending_on(features, share.features) if share else features
        else:
            flat_index = _placeholder_slots(marks, share.counts)
            held = [flat_index[share.holders == rank] for rank in range(partition.group.size)]
            features = route(share.features, held, wanted, partition.group)

        marks = {"image": marked} if self.one_placeholder else marks
        outputs = {
            modality: self._as_outputs(modality, features if len(marks) == 1 else features[mark[mine]])
            for modality, mark in marks.items()
        }
        return {key: None for key in self.host_keys if key in inputs} | {"mm_encoder_outputs": outputs}

    def identities(self, backbone: Any, inputs: Inputs, unpadded: UnpaddedBatch) -> Tensor:
        known = [modality for tower in self.towers for modality in tower.modalities]
        marked = torch.stack(list(self._placeholders(backbone, inputs, known, known).values())).any(0)
        return (unpadded.flat_index + 1) * marked[unpadded.flat_index]

    def _encode(self, backbone: Any, inputs: Inputs, group: Group, modalities: Sequence[str]) -> Share:
        _refuse_batch_statistics(backbone)
        device = _tokens(inputs).device
        pieces: list[Piece] = []
        holders: list[int] = []
        parts: list[Tensor] = []
        lengths: Counter[int] = Counter()  # of this rank's pieces
        for tower in self.towers:
            if not any(modality in modalities for modality in tower.modalities):
                continue
            found = tower.pieces(backbone, inputs)
            holders += assign([piece.cost for piece in found], group.size)
            mine = {index: piece for index, piece in enumerate(found, len(pieces)) if holders[index] == group.rank}
            pieces += found
            # A rank with nothing to encode still runs the tower, and takes part in its backward, for the engine's sake.
            work = list(mine.values()) or [tower.dummy(backbone, inputs)]
            work = [replace(piece, pixels=piece.pixels.to(device, non_blocking=True)) for piece in work]
            features = tower.encode(backbone, work, inputs)
            parts += features if mine else [features[0][:0]]
            lengths.update(dict(zip(mine, map(len, features), strict=False)))

        held = torch.cat(parts)
        for key in PIXELS.values():  # if pixels want gradients, every rank must send its features' back
            held = held if inputs.get(key) is None else _depending_on(held, inputs[key])
        everyone = gather_integers([lengths[index] for index in range(len(pieces))], group) if pieces else [[]]
        each, counts = torch.tensor(everyone, dtype=torch.int64).sum(0), Counter[str]()
        for piece, length in zip(pieces, each.tolist(), strict=True):
            counts[piece.modality] += length
        return Share(held, torch.tensor(holders, dtype=torch.int64).repeat_interleave(each), counts)

    def _placeholders(
        self, backbone: Any, inputs: Inputs, modalities: Sequence[str], present: Sequence[str]
    ) -> dict[str, Tensor]:
        """For each modality, which slots hold its placeholder."""

        def find(modality: str) -> Tensor:
            token, tokens = getattr(backbone.config, f"{modality}_token_id"), _tokens(inputs)
            if tokens.ndim == 2:
                return tokens.flatten().cpu() == token
            embedded = backbone.get_input_embeddings()(torch.tensor(token, device=tokens.device))
            return (tokens == embedded).all(-1).flatten().cpu()

        if not self.one_placeholder:
            return {modality: find(modality) for modality in modalities}
        found, types = find("image"), inputs.get("mm_token_type_ids")
        video = torch.full_like(found, "video" in present)
        if len(present) > 1 and types is not None:
            video = types.flatten().cpu() == VIDEO_TYPE
        return {"image": found & ~video, "video": found & video}

    def _as_outputs(self, modality: str, features: Tensor) -> SimpleNamespace:
        """As the tower would return them for one image."""
        first, *deeper = features.unbind(1)
        pooled = first[None] if modality in self.stacked else [first]
        return SimpleNamespace(pooler_output=pooled, deepstack_features=[[level] for level in deeper])


def _tokens(inputs: Inputs) -> Tensor:
    return inputs["input_ids"] if inputs.get("inputs_embeds") is None else inputs["inputs_embeds"]


def _depending_on(tensor: Tensor, other: Tensor) -> Tensor:
    """The same values, with a backward that also runs `other`'s, on zeros."""
    return tensor + other[:0].sum().to(tensor) if other.requires_grad else tensor


def _supplied(inputs: Inputs, known: Sequence[str], with_pixels: Sequence[str]) -> dict[str, Any]:
    """The towers' outputs that the caller has computed, by modality."""
    outputs = inputs.get("mm_encoder_outputs")
    if outputs is None:
        return {}
    if with_pixels:
        raise SequenceParallelError(f"Pass {PIXELS[with_pixels[0]]} or mm_encoder_outputs, but not both.")
    outputs = outputs if isinstance(outputs, Mapping) else {"image": outputs}
    return {modality: outputs[modality] for modality in known if outputs.get(modality) is not None}


def _select(supplied: Mapping[str, Any], marks: Mapping[str, Tensor], flat_index: Tensor) -> Tensor:
    """The features for these slots, out of the whole batch's."""
    parts = {modality: levels_of(outputs) for modality, outputs in supplied.items()}
    counts = {modality: sum(map(len, features)) for modality, features in parts.items()}
    filled = _placeholder_slots(marks, counts)
    whole = torch.cat([features for modality in marks for features in parts.get(modality, ())])
    ordered, rows = filled.sort()
    return whole[rows[torch.searchsorted(ordered, flat_index)].to(whole.device)]


def _placeholder_slots(marks: Mapping[str, Tensor], features: Mapping[str, int]) -> Tensor:
    """The slot of each feature, given how many each modality has."""
    for modality, mark in marks.items():
        if (tokens := int(mark.sum())) != features.get(modality, 0):
            raise SequenceParallelError(
                f"The batch has {tokens} {modality} tokens, which do not match its {features.get(modality, 0)} "
                f"{modality} features. Pass the ids and pixels that the processor made together, and do not truncate "
                "inside an image or a video."
            )
    return torch.cat([mark.nonzero().flatten() for mark in marks.values()])


def _refuse_batch_statistics(backbone: Any) -> None:
    for module in tower_modules(backbone):
        if module.training and isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d):
            raise UnsupportedModelError(
                f"The vision tower's {type(module).__name__} would take its statistics from one rank's images only. "
                "Put the tower in eval() mode."
            )
