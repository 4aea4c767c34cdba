"""The multimodal model types that the test suite shows to be exact. All are sharded before the embedding."""

from dataclasses import replace

from sp_train.models.adapters import Adapter
from sp_train.models.media.audio import AudioSpans, AudioWindows
from sp_train.models.media.division import DividedMedia
from sp_train.models.media.placed_patches import PlacedPatches
from sp_train.models.media.positions import multimodal_positions, omni_positions
from sp_train.models.media.towers import (
    FEATURE_CHOICE,
    AnyResolutionImages,
    PaddedTiles,
    PatchGrids,
    PooledFrames,
    Tiles,
)

QWEN = Adapter(lean=True, positions=multimodal_positions, media=DividedMedia((PatchGrids(),)))
OMNI = Adapter(lean=True, positions=omni_positions, media=DividedMedia((PatchGrids(),), audio=AudioWindows()))
IDEFICS = Adapter(lean=True, media=DividedMedia((PaddedTiles(),)))
LLAVA_TILES = Tiles((*FEATURE_CHOICE, "interpolate_pos_encoding"), sized=True)

VISION_FAMILIES: dict[str, Adapter] = {
    "gemma3": Adapter(lean=True, media=DividedMedia((Tiles(),), stacked=("image",))),
    "gemma4": Adapter(lean=True, media=DividedMedia((PlacedPatches(),), audio=AudioSpans())),
    "gemma4_unified": Adapter(
        lean=True, media=DividedMedia((PlacedPatches(pools=False),), audio=AudioSpans(conformer=False))
    ),
    "glm4v": replace(QWEN, media=DividedMedia((PatchGrids(takes_videos=False),), one_placeholder=True)),
    "idefics3": IDEFICS,
    "internvl": Adapter(lean=True, media=DividedMedia((Tiles(FEATURE_CHOICE),), stacked=("image",))),
    "llava": Adapter(lean=True, media=DividedMedia((LLAVA_TILES,))),
    "llava_onevision": Adapter(
        lean=True, media=DividedMedia((AnyResolutionImages(), PooledFrames()), stacked=("video",))
    ),
    "muse_glimmer": Adapter(lean=True, media=DividedMedia((PatchGrids(),))),
    "qwen2_5_omni_thinker": OMNI,
    "qwen2_5_vl": QWEN,
    "qwen2_vl": QWEN,
    "qwen3_5": QWEN,
    "qwen3_5_moe": QWEN,
    "qwen3_omni_moe_thinker": OMNI,
    "qwen3_vl": QWEN,
    "qwen3_vl_moe": QWEN,
    "qwen4": QWEN,
    "qwen4_moe": QWEN,
    "smolvlm": IDEFICS,
}
