"""Divides a batch's images, frames and audio among the ranks, and sends each feature to the rank with its token."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor, nn

from sp_train.batch.media import Division, Piece, PixelShare, content_identities, divide, gathered, share_among
from sp_train.batch.partition import Partition
from sp_train.batch.unpadded import UnpaddedBatch
from sp_train.comm.routing import route
from sp_train.compat.towers import as_input_features
from sp_train.errors import SequenceParallelError, UnsupportedModelError
from sp_train.models.context import Prefill, active_context
from sp_train.models.media.audio import AudioSpans, AudioWindows
from sp_train.models.media.encoding import Encoded, depending_on, encode, joined_ranges
from sp_train.models.media.lockstep import tower_parts
from sp_train.models.media.towers import PIXEL_MASK, PIXELS, Inputs, Tower, levels_of
from sp_train.models.sharding import Sharding, sharding_of
from sp_train.profiling import stage

VIDEO_TYPE = 2  # in mm_token_type_ids


@dataclass(frozen=True)
class DividedMedia:
    vision: tuple[Tower, ...]
    stacked: tuple[str, ...] = ()  # the modalities whose features the model takes as a tensor, and not as a list
    one_placeholder: bool = False  # whether the image token stands for video too
    audio: AudioWindows | AudioSpans | None = None

    @property
    def towers(self) -> tuple[Tower, ...]:
        return (*self.vision, self.audio) if self.audio else self.vision

    @property
    def host_keys(self) -> tuple[str, ...]:
        return (*(key for modality, key in PIXELS.items() if self.audio or modality != "audio"), PIXEL_MASK)

    @property
    def modalities(self) -> list[str]:
        return [modality for tower in self.towers for modality in tower.modalities]

    def pieces(self, backbone: Any, inputs: Inputs) -> list[Piece]:
        """Of a batch that has all its pixels, in the order of `modalities`."""
        for modality in self._with_pixels(inputs):
            if getattr(backbone.config, "audio_config" if modality == "audio" else "vision_config") is None:
                raise UnsupportedModelError(f"This model has no tower for {modality}. Leave {PIXELS[modality]} out.")
        return [piece for tower in self.towers for piece in tower.pieces(backbone, inputs)]

    def divide(self, pieces: Sequence[Piece], sharding: Sharding) -> Division:
        identities = content_identities(pieces) if sharding.settings.share_prefixes else None
        return divide([piece.outline for piece in pieces], sharding.group.size, identities)

    def tensors_of(self, piece: Piece) -> dict[str, Tensor]:
        """A piece's parts of the batch's tensors, by their keys."""
        return {PIXELS[piece.modality]: piece.pixels} | ({} if piece.mask is None else {PIXEL_MASK: piece.mask})

    def localize(self, backbone: Any, inputs: Inputs, partition: Partition) -> dict[str, Any]:
        own = self._with_pixels(inputs)
        pictured = [modality for tower in self.vision for modality in tower.modalities]
        supplied = _supplied(inputs, pictured, [modality for modality in own if modality in pictured])
        context = active_context()  # the tower runs for a prompt's first chunk only
        carried = context.mode.carried if context and isinstance(context.mode, Prefill) else {}
        if backbone not in carried:
            with stage("tower"):
                share = self._share(backbone, inputs)
                device = _tokens(inputs).device
                carried[backbone] = encode(self.towers, backbone, inputs, share, own, partition.group, device)
        encoded = cast(list[Encoded], carried[backbone])
        if not encoded and not supplied:
            return {}

        # All ranks hand the model the same modalities, empty or not, so that they call the same modules.
        present = [*own, *supplied]
        handed = [m for m in self.modalities if m in supplied or any(m in each.numbers for each in encoded)]
        marks = self._placeholders(backbone, inputs, handed, present)
        # With no pixels, a placeholder is just text.
        marks = {modality: mark for modality, mark in marks.items() if modality in present or not mark.any()}
        audio_marks = {"audio": marks.pop("audio")} if "audio" in marks else {}
        seen, heard = (next((x for x in encoded if ("audio" in x.numbers) == audio), None) for audio in (False, True))

        arguments: dict[str, Any] = {key: None for key in self.host_keys if key in inputs}
        if marks:
            features, mine = _own_features(seen, supplied, marks, partition)
            marks = {"image": torch.stack(list(marks.values())).any(0)} if self.one_placeholder else marks
            arguments["mm_encoder_outputs"] = {
                modality: self._as_outputs(modality, features if len(marks) == 1 else features[mark[mine]])
                for modality, mark in marks.items()
            }
        if self.audio and audio_marks:
            outputs, companions = self.audio.hand_over(_own_features(heard, {}, audio_marks, partition)[0][:, 0])
            arguments |= {PIXELS["audio"]: as_input_features(backbone, outputs), **companions}
        unused = [each.features for each, used in ((seen, marks), (heard, audio_marks)) if each and not used]
        return arguments | _tied_to_embeddings(unused, backbone, inputs, partition)

    def identities(self, backbone: Any, inputs: Inputs, unpadded: UnpaddedBatch) -> Tensor:
        division = self._share(backbone, inputs).division
        marks = self._placeholders(backbone, inputs, self.modalities, self._with_pixels(inputs))
        identities = torch.zeros(math.prod(unpadded.shape), dtype=torch.int64)
        for tower in self.towers:
            for modality in tower.modalities:
                flat_index = marks[modality].nonzero().flatten()
                indices = [index for index, outline in enumerate(division.outlines) if outline.modality == modality]
                outlines = [division.outlines[index] for index in indices]
                lengths = tower.lengths(backbone, outlines, len(flat_index)) if outlines else None
                if lengths and sum(lengths) == len(flat_index):
                    starts = [division.originals[index] * len(identities) for index in indices]
                    identities[flat_index] = 1 + joined_ranges(starts, lengths)
                else:  # like no other
                    identities[flat_index] = -1 - flat_index
        return identities[unpadded.flat_index]

    def _with_pixels(self, inputs: Inputs) -> list[str]:
        return [modality for modality in self.modalities if inputs.get(PIXELS[modality]) is not None]

    def _share(self, backbone: Any, inputs: Inputs) -> PixelShare:
        """This rank's pieces: as a data loader has divided them, or out of the whole batch's."""
        sharding = sharding_of(backbone)
        assert sharding is not None
        given = {key: inputs[key] for key in self.host_keys if inputs.get(key) is not None}
        if (share := share_among(given)) is None:
            pieces = self.pieces(backbone, {**inputs, **{key: gathered(value) for key, value in given.items()}})
            division = self.divide(pieces, sharding)
            share = PixelShare(division, {index: pieces[index] for index in division.encoded_by(sharding.group.rank)})
        draws = share.division.has_repeats and any(map(sharding.drops_out, tower_parts(backbone)))
        return share.with_repeats_apart() if draws else share

    def _placeholders(
        self, backbone: Any, inputs: Inputs, modalities: Sequence[str], present: Sequence[str]
    ) -> dict[str, Tensor]:
        """For each modality, which of the flattened `[batch, tokens]` are its placeholder."""

        def find(modality: str) -> Tensor:
            token, tokens = getattr(backbone.config, f"{modality}_token_id"), _tokens(inputs)
            if token is None:
                return torch.zeros(tokens.shape[:2].numel(), dtype=torch.bool)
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


def _own_features(
    encoded: Encoded | None, supplied: Mapping[str, Any], marks: Mapping[str, Tensor], partition: Partition
) -> tuple[Tensor, Tensor]:
    """The features for this rank's placeholders, and their flat indices."""
    marked = torch.stack(list(marks.values())).any(0)
    wanted = [
        flat_index[marked[flat_index]]
        for flat_index in (partition.flat_index[owned] for owned in partition.placement.owned)
    ]
    mine = wanted[partition.group.rank]
    if encoded is None or supplied:
        features = _select(supplied, marks, mine)
        return depending_on(features, encoded.features) if encoded else features, mine
    numbers = _numbers_by_token(marks, encoded.numbers)
    return route(encoded.features, encoded.held, [numbers[tokens] for tokens in wanted], partition.group), mine


def _tied_to_embeddings(unused: list[Tensor], backbone: Any, inputs: Inputs, partition: Partition) -> dict[str, Any]:
    """Features that the model is not handed still need their backward, which the other groups wait for."""
    if not unused:
        return {}
    if (given := inputs.get("inputs_embeds")) is not None:
        return {"inputs_embeds": reduce(depending_on, unused, partition.take(given))}

    def tie(module: nn.Module, arguments: tuple[object, ...], embedded: Tensor) -> Tensor:
        hook.remove()
        return reduce(depending_on, unused, embedded)

    # The model keeps its ids: some embed a placeholder as padding, or look up more for each layer.
    hook = backbone.get_input_embeddings().register_forward_hook(tie)
    return {}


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
    """The features for these tokens, out of the whole batch's."""
    parts = {modality: levels_of(outputs) for modality, outputs in supplied.items()}
    counts = {modality: sum(map(len, features)) for modality, features in parts.items()}
    filled = _placeholder_indices(marks, counts)
    whole = torch.cat([features for modality in marks for features in parts.get(modality, ())])
    ordered, rows = filled.sort()
    return whole[rows[torch.searchsorted(ordered, flat_index)].to(whole.device)]


def _numbers_by_token(marks: Mapping[str, Tensor], numbers: Mapping[str, Tensor]) -> Tensor:
    """For each flat index that holds a placeholder, the number of its feature."""
    flat_index = _placeholder_indices(marks, {modality: len(values) for modality, values in numbers.items()})
    by_token = torch.zeros_like(next(iter(marks.values())), dtype=torch.int64)
    return by_token.index_copy_(
        0, flat_index, torch.cat([numbers[modality] for modality in marks if modality in numbers])
    )


def _placeholder_indices(marks: Mapping[str, Tensor], features: Mapping[str, int]) -> Tensor:
    """The flat index of each feature's token, given how many features each modality has."""
    for modality, mark in marks.items():
        if (tokens := int(mark.sum())) != features.get(modality, 0):
            raise SequenceParallelError(
                f"The batch has {tokens} {modality} tokens, which do not match its {features.get(modality, 0)} "
                f"{modality} features. Pass the ids and pixels that the processor made together, and do not truncate "
                "inside an image, a video or an audio clip."
            )
    return torch.cat([mark.nonzero().flatten() for mark in marks.values()])
