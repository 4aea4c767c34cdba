"""The multimodal model types that the test suite shows to be exact. All are sharded before the embedding."""

from dataclasses import replace

from sp_train.models.adapters import Adapter
from sp_train.models.families.audio import GEMMA4_AUDIO, GEMMA4_UNIFIED_AUDIO, OMNI_AUDIO
from sp_train.models.media.division import DividedMedia
from sp_train.models.media.layout import Axis, MediaLayout, by_placed_patches, patch_grids
from sp_train.models.media.positions import multimodal_positions, omni_positions
from sp_train.models.media.towers import AnyResolutionImages, VisionTower

PIXELS = {"image": "pixel_values", "video": "pixel_values_videos"}
PIXEL_MASK = Axis("pixel_attention_mask", time_dim=1, optional=True)

# A video is a run of images to these towers, so one call takes both.
GRIDS = VisionTower(tuple(map(patch_grids, PIXELS, PIXELS.values())), varlen=True, splits_pictures=True)
PLACED_PATCHES = VisionTower(
    tuple(
        MediaLayout(modality, (Axis(key), Axis(f"{modality}_position_ids")), ndim=3, weight=by_placed_patches)
        for modality, key in PIXELS.items()
    )
)
# These models' processors give a video's frames as tiles.
TILES = VisionTower((MediaLayout("image", (Axis("pixel_values"),), ndim=4),))
SIZED_TILES = VisionTower(
    (MediaLayout("image", (Axis("pixel_values"), Axis("image_sizes", optional=True)), ndim=4),),
    options=("interpolate_pos_encoding",),
)
ROWS_OF_TILES = VisionTower((MediaLayout("image", (Axis("pixel_values", time_dim=1), PIXEL_MASK), 5, padded=True),))
FRAMES = VisionTower(
    (MediaLayout("video", (Axis("pixel_values_videos", time_dim=1),), ndim=5, closing=1),), call="video"
)

GRID_MEDIA = DividedMedia((GRIDS,), tapped="deepstack_visual_indexes")
QWEN = Adapter(lean=True, positions=multimodal_positions, media=GRID_MEDIA)
OMNI = Adapter(lean=True, positions=omni_positions, media=replace(GRID_MEDIA, audio=OMNI_AUDIO))
IDEFICS = Adapter(lean=True, media=DividedMedia((ROWS_OF_TILES,)))

VISION_FAMILIES: dict[str, Adapter] = {
    "gemma3": Adapter(lean=True, media=DividedMedia((TILES,), stacked=("image",))),
    "gemma4": Adapter(lean=True, media=DividedMedia((PLACED_PATCHES,), audio=GEMMA4_AUDIO)),
    "gemma4_unified": Adapter(lean=True, media=DividedMedia((PLACED_PATCHES,), audio=GEMMA4_UNIFIED_AUDIO)),
    "glm4v": replace(QWEN, media=replace(GRID_MEDIA, vision=(replace(GRIDS, call="video"),), one_placeholder=True)),
    "idefics3": IDEFICS,
    "internvl": Adapter(lean=True, media=DividedMedia((TILES,), stacked=("image",))),
    "llava": Adapter(lean=True, media=DividedMedia((SIZED_TILES,))),
    "llava_onevision": Adapter(lean=True, media=DividedMedia((AnyResolutionImages(), FRAMES), stacked=("video",))),
    "muse_glimmer": Adapter(lean=True, media=DividedMedia((replace(GRIDS, splits_pictures=False),))),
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
