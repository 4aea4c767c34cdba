"""The part of the check that decides how a model takes images, video and audio."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from sp_train.batch.media import FEATURES, holds_pixels
from sp_train.compat.towers import has_attention_layers
from sp_train.models.adapters import Adapter
from sp_train.models.media.audio import AudioTower
from sp_train.models.media.division import DividedMedia
from sp_train.models.media.lockstep import tower_owner, tower_parts
from sp_train.models.media.placeholders import read_marks
from sp_train.models.media.positions import multimodal_positions, positions_by_document
from sp_train.models.media.towers import Tower, VisionTower, feature_parameters
from sp_train.models.parts import find_parts
from sp_train.models.sharding import accepts, sharding_of
from sp_train.verify.cases import ALIKE, SEVERAL, Batch, Case, token_of
from sp_train.verify.media_layouts import find_tower, whole_batch
from sp_train.verify.step import Small, StepResult

Steps = Sequence[tuple[Case, StepResult]]
Passes = Callable[[Adapter, Steps], bool]


def with_media(small: Small, text: Adapter, passes: Passes) -> Adapter:
    """From the verdict on text, which refuses every other input, to the leanest that is exact with media too."""
    steps = [(case, step) for case, step in small.steps if case.media and "audio" not in case.media]
    if not steps:
        return text
    backbone = tower_owner(find_parts(small.model))
    offered = list(dict.fromkeys(one for case, _ in steps for one in case.media))
    positions = positions_by_document if hasattr(backbone, "compute_3d_position_ids") else None

    whole = replace(text, positions=positions, refused_inputs=(), shares_prefixes=False, tiled_layers=False)
    adapter, taken = _divided(backbone, whole, offered, steps, passes)
    if taken != offered and len(others := [one for one in offered if passes(whole, _rows_of(steps, one))]) > len(taken):
        adapter, taken = whole, others
    steps = [(case, step) for case, step in steps if set(case.media) <= set(taken)]
    if not taken or not passes(adapter, [(case, step) for case, step in steps if len(case.media) > 1]):
        return text

    packed = [(case, step) for case, step in steps if case.packed]
    quicker = replace(adapter, positions=multimodal_positions)
    if adapter.packing and adapter.positions and passes(quicker, packed):
        adapter = quicker
    elif adapter.packing and not passes(adapter, packed):
        adapter = replace(adapter, packing=False)
    alike = [(case, step) for case, step in steps if case.name.endswith(ALIKE)]
    shares = text.shares_prefixes and bool(alike) and passes(replace(adapter, shares_prefixes=True), alike)
    tiles = text.tiled_layers and passes(replace(adapter, tiled_layers=True), steps[:1])
    tried = {FEATURES, *(name for case, _ in steps for name in case.batch)}
    refused = tuple(name for name in text.refused_inputs if name not in tried and _modality_of(name) not in taken)
    return replace(adapter, shares_prefixes=shares, tiled_layers=tiles, refused_inputs=refused)


def with_audio(small: Small, adapter: Adapter, passes: Passes) -> Adapter:
    """From a verdict that refuses audio to one that takes it, if that is exact. It costs the pictures nothing."""
    steps = [(case, step) for case, step in small.steps if "audio" in case.media]
    if not steps:
        return adapter
    tried = {name for case, _ in steps for name in case.batch}
    refused = tuple(name for name in adapter.refused_inputs if name not in tried)

    def candidates() -> Iterator[Adapter]:
        backbone, media = tower_owner(find_parts(small.model)), adapter.media
        if adapter.lean and len(names := feature_parameters(type(backbone), "audio")) > 1:
            tower = AudioTower(names[0], names[1], unread=tuple(filter(holds_pixels, names[2:])))
            yield replace(
                adapter, media=replace(media if isinstance(media, DividedMedia) else DividedMedia(()), audio=tower)
            )
        if media is None:  # every rank runs the whole tower
            yield adapter
            if adapter.tiled_layers:
                yield replace(adapter, tiled_layers=False)

    for candidate in candidates():
        candidate = replace(candidate, refused_inputs=refused)
        if passes(candidate, [pair for pair in steps if candidate.packing or not pair[0].packed]):
            return candidate
    return adapter


def as_it_is_read(model: nn.Module, batch: Batch) -> Batch:
    """With this rank's share for the pixels, as under `finetune`. So the model's forward must not touch them."""
    sharding = sharding_of(model)
    assert sharding is not None
    if not isinstance(media := sharding.adapter.media, DividedMedia) or not media.divides_tower:
        return batch
    share = media.share_of(sharding, batch)
    return batch | dict.fromkeys(share.keys, share)


def _divided(
    backbone: Any, adapter: Adapter, offered: list[str], steps: Steps, passes: Passes
) -> tuple[Adapter, list[str]]:
    """With each rank embedding only its own tokens. Also gives the modalities that are exact that way."""
    if not adapter.lean or not accepts(backbone, FEATURES):
        return adapter, []
    media, taken = DividedMedia(()), list[str]()
    for modality in offered:
        rows = _rows_of(steps, modality)
        batch = next((case.batch for case, _ in rows if case.name.startswith(SEVERAL)), rows[0][0].batch)
        shares_token = not (batch["input_ids"] == token_of(backbone.config, modality)).any()
        stacked = (*media.stacked, modality) if _returns_a_tensor(backbone, modality, batch) else media.stacked
        reads_marks = shares_token and _reads_video_marks(backbone, batch["input_ids"])
        for tower in _towers(backbone, modality, batch):
            tried = DividedMedia((*media.vision, tower), stacked, shares_token, reads_video_marks=reads_marks)
            if passes(replace(adapter, media=replace(tried, large_picture=0)), rows):
                media, taken = tried, [*taken, modality]
                break
    return replace(adapter, media=media), taken


def _towers(backbone: Any, modality: str, batch: dict[str, Any]) -> Iterator[Tower]:
    """From the one that divides most."""
    kept = next((key for key, x in batch.items() if key.startswith(modality) and key.endswith("_mask")), None)
    if (tower := find_tower(backbone, modality, batch)) is not None:
        tower = replace(tower, layouts=(replace(tower.layouts[0], kept=kept),))
        if _packs_patches(tower) and has_attention_layers(tower_parts(backbone, audio=False)):
            if not tower.irregular:
                yield replace(tower, varlen=True, splits_pictures=True)
            yield replace(tower, varlen=True)
        yield tower
    yield whole_batch(backbone, modality, batch)


def _reads_video_marks(backbone: Any, ids: Tensor) -> bool:
    """Of a batch with video alone, whose placeholder is that of images too."""
    with suppress(AttributeError, TypeError, ValueError):
        marks = read_marks(backbone, ids)
        return bool(marks["video"].any() and not marks["image"].any())
    return False


def _packs_patches(tower: VisionTower) -> bool:
    """Whether its table counts single patches, which then lie end to end."""
    return len(next(iter(tower.layouts[0].axes[0].terms), ())) > 1


def _returns_a_tensor(backbone: Any, modality: str, batch: dict[str, Any]) -> bool:
    whole = whole_batch(backbone, modality, batch)
    return isinstance(whole.outputs(backbone, whole.pieces(backbone, batch)[0], batch).pooler_output, Tensor)


def _rows_of(steps: Steps, modality: str) -> Steps:
    """The cases with this modality alone, and a row for each sample."""
    return [(c, step) for c, step in steps if c.media == (modality,) and not c.packed and not c.name.endswith(ALIKE)]


def _modality_of(argument: str) -> str | None:
    """Of an argument that only describes media."""
    if re.search("video|second_per_grid", argument):
        return "video"
    return "image" if re.search("pixel|image|vision_feature", argument) else None
