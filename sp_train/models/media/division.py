"""Divides a batch's images, frames and audio among the ranks, and sends each feature to the rank with its token."""

import inspect
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor

from sp_train.batch.media import (
    FEATURES,
    Division,
    Outline,
    Piece,
    PixelShare,
    content_identities,
    divide,
    gathered,
    share_among,
)
from sp_train.batch.partition import Partition
from sp_train.batch.unpadded import UnpaddedBatch
from sp_train.errors import UnsupportedModelError
from sp_train.models.context import Prefill, active_context
from sp_train.models.media.attention import can_split_patches, hook_blocks
from sp_train.models.media.audio import AudioTower
from sp_train.models.media.encoding import Encoded, encode, joined_ranges
from sp_train.models.media.layout import Inputs
from sp_train.models.media.lockstep import tower_owner, tower_parts
from sp_train.models.media.placeholders import (
    features_of_caller,
    own_features,
    placeholder_indices,
    read_marks,
    tied_to_embeddings,
    tokens_of,
)
from sp_train.models.media.towers import LARGE_PICTURE, Tower, VisionTower, WholeBatch
from sp_train.models.sharding import Sharding, sharding_of
from sp_train.profiling import stage

VIDEO_TYPE = 2  # in mm_token_type_ids


@dataclass(frozen=True)
class DividedMedia:
    vision: tuple[Tower, ...]
    stacked: tuple[str, ...] = ()  # the modalities whose features the model takes as a tensor, and not as a list
    one_placeholder: bool = False  # whether the image token stands for video too
    audio: AudioTower | None = None
    reads_video_marks: bool = False  # whether the model then tells the two apart by the marks around a video
    # Every rank calls the tower on the whole batch, as the plain model does. Any change to the tower is then exact.
    whole_tower: bool = False
    # The setting that lists the blocks whose outputs the tower reads besides the last's. With None, it may read any.
    tapped: str | None = None
    # The ranks share a picture that is more than a rank's part and has this many patches.
    large_picture: int = LARGE_PICTURE

    @cached_property
    def towers(self) -> tuple[Tower, ...]:
        towers = (*self.vision, self.audio) if self.audio else self.vision
        if not self.whole_tower:
            return towers
        return tuple(whole for tower in towers for whole in _on_whole_batch(tower))

    @cached_property
    def pixel_keys(self) -> dict[str, tuple[str, ...]]:
        return {modality: keys for tower in self.towers for modality, keys in tower.pixel_keys.items()}

    @property
    def host_keys(self) -> tuple[str, ...]:
        return tuple(key for keys in self.pixel_keys.values() for key in keys)

    @property
    def unread_keys(self) -> tuple[str, ...]:
        """Those of the `host_keys` that are in no piece."""
        return self.audio.unread if self.audio else ()

    @property
    def divides_tower(self) -> bool:
        return not any(isinstance(tower, WholeBatch) for tower in self.towers)

    def prepare(self, backbone: Any) -> None:
        if any(isinstance(tower, VisionTower) and tower.splits_pictures for tower in self.vision):
            tapped = None if self.tapped is None else getattr(backbone.config.vision_config, self.tapped, ())
            hook_blocks(tower_parts(backbone, audio=False), tapped)

    def pieces(self, backbone: Any, inputs: Inputs) -> list[Piece]:
        """Of a batch that has all its pixels: images, then video, then audio."""
        for modality in self._with_pixels(inputs):
            if getattr(backbone.config, "audio_config" if modality == "audio" else "vision_config", True) is None:
                key = self.pixel_keys[modality][0]
                raise UnsupportedModelError(f"This model has no tower for {modality}. Leave {key} out.")
        return [piece for tower in self.towers for piece in tower.pieces(backbone, inputs)]

    def divide(
        self, pieces: Sequence[Piece], sharding: Sharding, identities: Sequence[Hashable] | None = None
    ) -> Division:
        """Equal pieces are found by their pixels, unless the caller knows their `identities`."""
        parts = tower_parts(tower_owner(sharding.parts), audio=False)
        by_modality = {modality: tower for tower in self.towers for modality in tower.pixel_keys}

        def together(outline: Outline, fair_share: float) -> bool:
            tower = by_modality[outline.modality]
            if not isinstance(tower, VisionTower):
                return isinstance(tower, WholeBatch)
            large = tower.splits_pictures and outline.cost > fair_share and outline.shape[0] >= self.large_picture
            return large and can_split_patches(parts)

        if not sharding.settings.share_prefixes:
            identities = None
        elif identities is None:
            identities = content_identities(pieces)
        return divide([piece.outline for piece in pieces], sharding.group.size, identities, together)

    def share_of(self, sharding: Sharding, inputs: Inputs) -> PixelShare:
        """This rank's, of a batch that has all its pixels."""
        pieces = self.pieces(tower_owner(sharding.parts), inputs)
        division = self.divide(pieces, sharding)
        own = {index: pieces[index] for index in division.encoded_by(sharding.group.rank)}
        return PixelShare(division, own, [key for key in self.host_keys if inputs.get(key) is not None])

    def tensors_of(self, piece: Piece) -> dict[str, Tensor]:
        """A piece's parts of the batch's tensors, by their keys."""
        return {self.pixel_keys[piece.modality][0]: piece.pixels, **piece.beside}

    def localize(self, backbone: Any, inputs: Inputs, partition: Partition) -> dict[str, Any]:
        own = self._with_pixels(inputs)
        pictured = [modality for modality in self.pixel_keys if modality != "audio"]
        supplied = features_of_caller(inputs, pictured, [self.pixel_keys[m][0] for m in own if m in pictured])
        context = active_context()  # the tower runs for a prompt's first chunk only
        carried = context.mode.carried if context and isinstance(context.mode, Prefill) else {}
        if backbone not in carried:
            with stage("tower"):
                share, device = self._share(backbone, inputs), tokens_of(inputs).device
                carried[backbone] = encode(self.towers, backbone, inputs, share, partition.group, device)
        encoded = cast(list[Encoded], carried[backbone])
        arguments: dict[str, Any] = {key: None for key in self.host_keys if key in inputs}
        if not encoded and not supplied:
            if own:  # its pixels are all padding
                placeholder_indices(self._placeholders(backbone, inputs, own, own), {})
            return arguments

        # All ranks hand the model the same modalities, empty or not, so that they call the same modules.
        present = [*own, *supplied]
        handed = [m for m in self.pixel_keys if m in present or any(m in each.numbers for each in encoded)]
        marks = self._placeholders(backbone, inputs, handed, present)
        # With no pixels, a placeholder is just text.
        marks = {modality: mark for modality, mark in marks.items() if modality in present or not mark.any()}
        audio_marks = {"audio": marks.pop("audio")} if "audio" in marks else {}
        pictures, sounds = (
            next((x for x in encoded if ("audio" in x.numbers) == audio), None) for audio in (False, True)
        )
        for modality, (key, kept) in self._kept(inputs).items():
            arguments[key] = None
            if modality in supplied:
                supplied[modality] = [torch.cat(list(supplied[modality]))[kept]]
            elif pictures:
                pictures = replace(pictures, numbers={**pictures.numbers, modality: pictures.numbers[modality][kept]})

        if marks:
            _require_argument(type(backbone), FEATURES)
            features, mine = own_features(pictures, supplied, marks, partition)
            own_marks = {modality: mark[mine] for modality, mark in marks.items()}
            if self.one_placeholder:
                own_marks = self._as_the_model_reads(backbone, inputs, partition, mine)
            arguments[FEATURES] = {
                modality: self._as_outputs(modality, features if len(own_marks) == 1 else features[mark])
                for modality, mark in own_marks.items()
            }
        if self.audio and audio_marks:
            arguments |= self.audio.hand_over(backbone, own_features(sounds, {}, audio_marks, partition)[0][:, 0])
        unused = [each.features for each, used in ((pictures, marks), (sounds, audio_marks)) if each and not used]
        return arguments | tied_to_embeddings(unused, backbone, inputs, partition)

    def identities(self, backbone: Any, inputs: Inputs, unpadded: UnpaddedBatch) -> Tensor:
        sharding = sharding_of(backbone)
        assert sharding is not None
        backbone = tower_owner(sharding.parts)
        division, masks = self._share(backbone, inputs).division, self._kept(inputs)
        marks = self._placeholders(backbone, inputs, list(self.pixel_keys), self._with_pixels(inputs))
        identities = torch.zeros(math.prod(unpadded.shape), dtype=torch.int64)
        for tower in self.towers:
            for modality in tower.pixel_keys:
                flat_index = marks[modality].nonzero().flatten()
                kept = masks[modality][1] if modality in masks else torch.ones_like(flat_index, dtype=torch.bool)
                indices = [index for index, outline in enumerate(division.outlines) if outline.modality == modality]
                outlines = [division.outlines[index] for index in indices]
                lengths = tower.lengths(backbone, outlines, len(kept)) if outlines else None
                if lengths and sum(lengths) == len(kept) and kept.sum() == len(flat_index):
                    starts = [division.originals[index] << 32 for index in indices]
                    identities[flat_index] = 1 + joined_ranges(starts, lengths)[kept]
                else:  # like no other
                    identities[flat_index] = -1 - flat_index
        return identities[unpadded.flat_index]

    def _kept(self, inputs: Inputs) -> dict[str, tuple[str, Tensor]]:
        """For a modality of which the model drops some features, the key of the mask that says which, and that mask."""
        layouts = [layout for tower in self.vision if isinstance(tower, VisionTower) for layout in tower.layouts]
        masked = [(one.modality, one.kept) for one in layouts if one.kept and inputs.get(one.kept) is not None]
        return {modality: (key, inputs[key].cpu()) for modality, key in masked}

    def _with_pixels(self, inputs: Inputs) -> list[str]:
        return [modality for modality, keys in self.pixel_keys.items() if inputs.get(keys[0]) is not None]

    def _share(self, backbone: Any, inputs: Inputs) -> PixelShare:
        """This rank's pieces: as a data loader has divided them, or out of the whole batch's."""
        sharding = sharding_of(backbone)
        assert sharding is not None
        given = {key: inputs[key] for key in self.host_keys if inputs.get(key) is not None}
        if given and self.whole_tower and sharding.group.size > 1:
            sharding.warn_once(
                "whole tower",
                "The tower has a hook, a patch or a module of yours, which may work across images. So every rank runs "
                "all of it, and its time and memory are not divided.",
            )
        if (share := share_among(given, self.unread_keys)) is None or self.whole_tower:
            share = self.share_of(sharding, {**inputs, **{key: gathered(value) for key, value in given.items()}})
        draws = share.division.has_repeats and any(map(sharding.drops_out, tower_parts(backbone)))
        return share.with_repeats_apart() if draws else share

    def _placeholders(
        self, backbone: Any, inputs: Inputs, modalities: Sequence[str], present: Sequence[str]
    ) -> dict[str, Tensor]:
        """For each modality, which of the flattened `[batch, tokens]` are its placeholder."""

        def find(modality: str) -> Tensor:
            token, tokens = getattr(backbone.config, f"{modality}_token_id", None), tokens_of(inputs)
            if token is None:
                return torch.zeros(tokens.shape[:2].numel(), dtype=torch.bool)
            if tokens.ndim == 2:
                return tokens.flatten().cpu() == token
            embedded = backbone.get_input_embeddings()(torch.tensor(token, device=tokens.device))
            return (tokens == embedded).all(-1).flatten().cpu()

        marks = {modality: find(modality) for modality in modalities}
        if self.one_placeholder and marks.keys() - {"audio"}:
            return marks | self._told_apart(backbone, inputs, find("image"), present)
        return marks

    def _told_apart(self, backbone: Any, inputs: Inputs, found: Tensor, present: Sequence[str]) -> dict[str, Tensor]:
        """Which of the placeholders that were `found` stand for images, and which for video, if they are one token."""
        if self.reads_video_marks and inputs.get("input_ids") is not None:
            return read_marks(backbone, inputs["input_ids"])
        types, has_both = inputs.get("mm_token_type_ids"), {"image", "video"} <= set(present)
        video = torch.full_like(found, "video" in present)
        if has_both and types is not None:
            video = types.flatten().cpu() == VIDEO_TYPE
        if has_both and bool(video.all() or not video.any()):
            raise UnsupportedModelError(
                f"{type(backbone).__name__} cannot tell the tokens of images from those of video in one batch. Train "
                "on one kind, or on one sample at a time without packing."
            )
        return {"image": found & ~video, "video": found & video}

    def _as_the_model_reads(
        self, backbone: Any, inputs: Inputs, partition: Partition, mine: Tensor
    ) -> dict[str, Tensor]:
        """As which modality the model will take each of this rank's placeholders, if they are all one token."""
        if not self.reads_video_marks or inputs.get("input_ids") is None or not len(partition.own):
            return {"image": torch.ones(len(mine), dtype=torch.bool)}
        marks = read_marks(backbone, partition.take(inputs["input_ids"]))
        return {modality: mark[marks["image"] | marks["video"]] for modality, mark in marks.items()}

    def _as_outputs(self, modality: str, features: Tensor) -> SimpleNamespace:
        """As the tower would return them for one image."""
        first, *deeper = features.unbind(1)
        pooled = first[None] if modality in self.stacked else [first]
        return SimpleNamespace(pooler_output=pooled, deepstack_features=[[level] for level in deeper])


def _on_whole_batch(tower: Any) -> list[WholeBatch]:
    if isinstance(tower, WholeBatch):
        return [tower]
    if not isinstance(tower, VisionTower):
        return [WholeBatch(modality, keys, modality) for modality, keys in tower.pixel_keys.items()]
    wholes = []
    for layout in tower.layouts:
        call = tower.call if len(tower.layouts) == 1 else layout.modality
        options = (*tower.options, *(axis.key for axis in layout.axes[1:]))
        wholes.append(WholeBatch(layout.modality, tower.pixel_keys[layout.modality], call, options, tower.casts))
    return wholes


def _require_argument(kind: type, name: str) -> None:
    """A forward that does not name the argument would swallow it in `**kwargs`, and train without its images."""
    forwards = (vars(base)["forward"] for base in kind.__mro__ if "forward" in vars(base))
    if not any(name in inspect.signature(forward).parameters for forward in forwards):
        raise UnsupportedModelError(
            f"{kind.__name__}.forward takes no {name}, by which each rank hands it its own images' features. "
            "Install the release of transformers that `sp-train doctor` names."
        )
