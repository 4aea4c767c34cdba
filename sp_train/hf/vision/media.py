"""Deals a batch's images and frames to the ranks, and sends each feature to the rank that holds its token.

A feature is known by the slot of the placeholder token that it takes the place of.
"""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from sp_train.comm.collectives import gather_integers
from sp_train.comm.routing import route
from sp_train.errors import SequenceParallelError, UnsupportedModelError
from sp_train.hf.call import active_call
from sp_train.hf.cut import Cut
from sp_train.hf.vision.encoders import PIXELS, Encoder, Inputs, Piece, levels_of
from sp_train.hf.vision.lockstep import needed_anywhere, tower_modules

VIDEO_TYPE = 2  # in mm_token_type_ids


@dataclass(frozen=True)
class DividedMedia:
    encoders: tuple[Encoder, ...]
    stacked: tuple[str, ...] = ()  # the modalities whose features the model takes as a tensor, and not as a list
    one_placeholder: bool = False  # whether the image token stands for video too
    host_keys: tuple[str, ...] = (*PIXELS.values(), "pixel_attention_mask")

    def localize(self, backbone: Any, inputs: Inputs, cut: Cut) -> dict[str, Any]:
        known = [modality for encoder in self.encoders for modality in encoder.modalities]
        own = [modality for modality in known if inputs.get(PIXELS[modality]) is not None]
        supplied = _supplied(inputs, known, own)
        needed = needed_anywhere([modality in own for modality in known], backbone, cut.group)
        encoded = [modality for modality, need in zip(known, needed, strict=True) if need]
        modalities = [modality for modality in known if modality in encoded or modality in supplied]
        if not modalities:
            return {}

        marks = self._placeholders(backbone, inputs, modalities, [*own, *supplied])
        marked = torch.stack(list(marks.values())).any(0)
        wanted = [slots[marked[slots]] for slots in (cut.stream.slots[owned] for owned in cut.placement.owned)]
        mine = wanted[cut.group.rank]

        def encode() -> tuple[Tensor, list[Piece], list[int], Tensor]:
            call = active_call()  # the chunks of a prompt share their states, so the tower runs for the first only
            states = {} if call is None or call.states is None else call.states
            if backbone not in states:
                states[backbone] = self._encode(backbone, inputs, cut, encoded)
            return states[backbone]

        if supplied:
            features = _select(supplied, marks, mine)
            if encoded:  # for another group's sake
                features = torch.cat([features, encode()[0].to(features)])
        else:
            features, pieces, holders, lengths = encode()
            slots = _slots_of(pieces, lengths, marks)
            holder = torch.tensor(holders, dtype=torch.int64).repeat_interleave(lengths)
            features = route(features, [slots[holder == rank] for rank in range(cut.group.size)], wanted, cut.group)

        # All ranks hand over the same modalities, empty or not, so that they run the same code and the same backward.
        marks = {"image": marked} if self.one_placeholder else marks
        outputs = {
            modality: self._as_outputs(modality, features if len(marks) == 1 else features[mark[mine]])
            for modality, mark in marks.items()
        }
        return {key: None for key in self.host_keys if key in inputs} | {"mm_encoder_outputs": outputs}

    def _encode(
        self, backbone: Any, inputs: Inputs, cut: Cut, modalities: Sequence[str]
    ) -> tuple[Tensor, list[Piece], list[int], Tensor]:
        """This rank's features; and the group's pieces, with the rank that holds each and how many features it has."""
        _refuse_batch_statistics(backbone)
        device, rank = _tokens(inputs).device, cut.group.rank
        parts: list[Tensor] = []
        pieces: list[Piece] = []
        holders: list[int] = []
        counts: dict[int, int] = {}
        for encoder in self.encoders:
            if not any(modality in modalities for modality in encoder.modalities):
                continue
            found = encoder.pieces(backbone, inputs)
            holders += deal([piece.cost for piece in found], cut.group.size)
            mine = {index: piece for index, piece in enumerate(found, len(pieces)) if holders[index] == rank}
            pieces += found
            # A rank with nothing to encode still runs the tower, and takes part in its backward, for the engine's sake.
            share = list(mine.values()) or [encoder.blank(backbone, inputs)]
            share = [replace(piece, pixels=piece.pixels.to(device, non_blocking=True)) for piece in share]
            features = encoder.encode(backbone, share, inputs)
            parts += features if mine else [features[0][:0]]
            counts.update(zip(mine, map(len, features), strict=False))

        held = torch.cat(parts)
        if torch.is_grad_enabled() and not held.requires_grad and any(piece.pixels.requires_grad for piece in pieces):
            held.requires_grad_()  # the ranks that encoded those pixels wait for this rank's gradients
        lengths = [counts.get(index, 0) for index in range(len(pieces))]
        everyone = gather_integers(lengths, cut.group) if pieces else [lengths]
        return held, pieces, holders, torch.tensor(everyone, dtype=torch.int64).sum(0)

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


def deal(costs: Sequence[int], ranks: int) -> list[int]:
    """A rank for each cost: the dearest goes to the least busy. None gets more than the mean and one more piece."""
    holders, loads = [0] * len(costs), [(0, rank) for rank in range(ranks)]
    for index in sorted(range(len(costs)), key=costs.__getitem__, reverse=True):
        load, holders[index] = loads[0]
        heapq.heapreplace(loads, (load + costs[index], holders[index]))
    return holders


def _tokens(inputs: Inputs) -> Tensor:
    return inputs["input_ids"] if inputs.get("inputs_embeds") is None else inputs["inputs_embeds"]


def _supplied(inputs: Inputs, known: Sequence[str], with_pixels: Sequence[str]) -> dict[str, Any]:
    """The towers' outputs that the caller has computed, by modality."""
    outputs = inputs.get("mm_encoder_outputs")
    if outputs is None:
        return {}
    if with_pixels:
        raise SequenceParallelError(f"Pass {PIXELS[with_pixels[0]]} or mm_encoder_outputs, but not both.")
    outputs = outputs if isinstance(outputs, Mapping) else {"image": outputs}
    return {modality: outputs[modality] for modality in known if outputs.get(modality) is not None}


def _select(supplied: Mapping[str, Any], marks: Mapping[str, Tensor], slots: Tensor) -> Tensor:
    """The features for these slots, out of the whole batch's."""
    parts = {modality: levels_of(outputs) for modality, outputs in supplied.items()}
    counts = {modality: sum(map(len, features)) for modality, features in parts.items()}
    filled = _placeholder_slots(marks, counts)
    whole = torch.cat([features for modality in marks for features in parts.get(modality, ())])
    ordered, rows = filled.sort()
    return whole[rows[torch.searchsorted(ordered, slots)].to(whole.device)]


def _slots_of(pieces: Sequence[Piece], lengths: Tensor, marks: Mapping[str, Tensor]) -> Tensor:
    """The slot of each feature of `pieces`, which come modality by modality."""
    counts = dict.fromkeys(marks, 0)
    for piece, length in zip(pieces, lengths.tolist(), strict=True):
        counts[piece.modality] += length
    return _placeholder_slots(marks, counts)


def _placeholder_slots(marks: Mapping[str, Tensor], features: Mapping[str, int]) -> Tensor:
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
