"""Divides a batch's images, frames and audio among the ranks, and sends each feature to the rank with its token."""

import inspect
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor, nn

from sp_train.batch.media import (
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
from sp_train.comm.routing import route
from sp_train.compat.towers import as_input_features
from sp_train.errors import SequenceParallelError, UnsupportedModelError
from sp_train.models.context import Prefill, active_context
from sp_train.models.media.attention import can_split_patches, hook_blocks
from sp_train.models.media.audio import FRAMES, AudioSpans, AudioWindows
from sp_train.models.media.encoding import Encoded, depending_on, encode, joined_ranges, layers_in
from sp_train.models.media.layout import Inputs
from sp_train.models.media.lockstep import tower_owner, tower_parts
from sp_train.models.media.towers import Tower, VisionTower, WholeBatch, levels_of
from sp_train.models.sharding import Sharding, sharding_of
from sp_train.profiling import stage

VIDEO_TYPE = 2  # in mm_token_type_ids
FEATURES = "mm_encoder_outputs"  # the argument by which a model takes ready features


@dataclass(frozen=True)
class DividedMedia:
    vision: tuple[Tower, ...]
    stacked: tuple[str, ...] = ()  # the modalities whose features the model takes as a tensor, and not as a list
    one_placeholder: bool = False  # whether the image token stands for video too
    audio: AudioWindows | AudioSpans | None = None
    reads_video_marks: bool = False  # whether the model then tells the two apart by the marks around a video
    # Every rank calls the tower on the whole batch, as the plain model does. Any change to the tower is then exact.
    whole_tower: bool = False
    # The setting that lists the blocks whose outputs the tower reads besides the last's. With None, it may read any.
    tapped: str | None = None
    # The ranks share a picture that is more than a rank's part and has this many patches: half a megapixel in Qwen.
    large_picture: int = 2048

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
    def divides_tower(self) -> bool:
        return not any(isinstance(tower, WholeBatch) for tower in self.towers)

    def prepare(self, backbone: Any) -> None:
        if any(isinstance(tower, VisionTower) and tower.splits_pictures for tower in self.vision):
            tapped = None if self.tapped is None else getattr(backbone.config.vision_config, self.tapped, ())
            hook_blocks(layers_in(tower_parts(backbone, audio=False)), tapped)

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
            return large and can_split_patches(parts, layers_in(parts))

        if not sharding.settings.share_prefixes:
            identities = None
        elif identities is None:
            identities = content_identities(pieces)
        return divide([piece.outline for piece in pieces], sharding.group.size, identities, together)

    def tensors_of(self, piece: Piece) -> dict[str, Tensor]:
        """A piece's parts of the batch's tensors, by their keys."""
        return {self.pixel_keys[piece.modality][0]: piece.pixels, **piece.beside}

    def localize(self, backbone: Any, inputs: Inputs, partition: Partition) -> dict[str, Any]:
        own = self._with_pixels(inputs)
        pictured = [modality for modality in self.pixel_keys if modality != "audio"]
        supplied = _supplied(inputs, pictured, [self.pixel_keys[m][0] for m in own if m in pictured])
        context = active_context()  # the tower runs for a prompt's first chunk only
        carried = context.mode.carried if context and isinstance(context.mode, Prefill) else {}
        if backbone not in carried:
            with stage("tower"):
                share, device = self._share(backbone, inputs), _tokens(inputs).device
                carried[backbone] = encode(self.towers, backbone, inputs, share, partition.group, device)
        encoded = cast(list[Encoded], carried[backbone])
        arguments: dict[str, Any] = {key: None for key in self.host_keys if key in inputs}
        if not encoded and not supplied:
            if own:  # its pixels are all padding
                _placeholder_indices(self._placeholders(backbone, inputs, own, own), {})
            return arguments

        # All ranks hand the model the same modalities, empty or not, so that they call the same modules.
        present = [*own, *supplied]
        handed = [m for m in self.pixel_keys if m in present or any(m in each.numbers for each in encoded)]
        marks = self._placeholders(backbone, inputs, handed, present)
        # With no pixels, a placeholder is just text.
        marks = {modality: mark for modality, mark in marks.items() if modality in present or not mark.any()}
        audio_marks = {"audio": marks.pop("audio")} if "audio" in marks else {}
        seen, heard = (next((x for x in encoded if ("audio" in x.numbers) == audio), None) for audio in (False, True))
        for modality, (key, kept) in self._kept(inputs).items():
            arguments[key] = None
            if modality in supplied:
                supplied[modality] = [torch.cat(list(supplied[modality]))[kept]]
            elif seen:
                seen = replace(seen, numbers={**seen.numbers, modality: seen.numbers[modality][kept]})

        if marks:
            _require_argument(type(backbone), FEATURES)
            features, mine = _own_features(seen, supplied, marks, partition)
            own_marks = {modality: mark[mine] for modality, mark in marks.items()}
            if self.one_placeholder:
                own_marks = self._as_the_model_reads(backbone, inputs, partition, mine)
            arguments[FEATURES] = {
                modality: self._as_outputs(modality, features if len(own_marks) == 1 else features[mark])
                for modality, mark in own_marks.items()
            }
        if self.audio and audio_marks:
            outputs, companions = self.audio.hand_over(_own_features(heard, {}, audio_marks, partition)[0][:, 0])
            arguments |= {FRAMES: as_input_features(backbone, outputs), **companions}
        unused = [each.features for each, used in ((seen, marks), (heard, audio_marks)) if each and not used]
        return arguments | _tied_to_embeddings(unused, backbone, inputs, partition)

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
        if (share := share_among(given)) is None or self.whole_tower:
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
            token, tokens = getattr(backbone.config, f"{modality}_token_id", None), _tokens(inputs)
            if token is None:
                return torch.zeros(tokens.shape[:2].numel(), dtype=torch.bool)
            if tokens.ndim == 2:
                return tokens.flatten().cpu() == token
            embedded = backbone.get_input_embeddings()(torch.tensor(token, device=tokens.device))
            return (tokens == embedded).all(-1).flatten().cpu()

        if not self.one_placeholder:
            return {modality: find(modality) for modality in modalities}
        if self.reads_video_marks and inputs.get("input_ids") is not None:
            return read_marks(backbone, inputs["input_ids"])
        found, types = find("image"), inputs.get("mm_token_type_ids")
        video = torch.full_like(found, "video" in present)
        if len(present) > 1 and types is not None:
            video = types.flatten().cpu() == VIDEO_TYPE
        if {"image", "video"} <= set(present) and bool(video.all() or not video.any()):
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


def read_marks(backbone: Any, ids: Tensor) -> dict[str, Tensor]:
    """Which of the flattened `ids` the model takes for each modality's placeholders."""
    image, video = backbone.get_placeholder_mask(ids.cpu(), inputs_embeds=ids.cpu())
    return {"image": image.flatten(), "video": video.flatten()}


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


def _supplied(inputs: Inputs, known: Sequence[str], pixel_keys: Sequence[str]) -> dict[str, Sequence[Tensor]]:
    """The features that the caller has computed, by modality."""
    outputs = inputs.get(FEATURES)
    if outputs is None:
        return {}
    if pixel_keys:
        raise SequenceParallelError(f"Pass {pixel_keys[0]} or {FEATURES}, but not both.")
    outputs = outputs if isinstance(outputs, Mapping) else {"image": outputs}
    return {modality: levels_of(outputs[modality]) for modality in known if outputs.get(modality) is not None}


def _select(parts: Mapping[str, Sequence[Tensor]], marks: Mapping[str, Tensor], flat_index: Tensor) -> Tensor:
    """The features for these tokens, out of the whole batch's."""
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
