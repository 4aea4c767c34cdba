"""Small images and videos of noise, as the arguments that a model takes them in."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from sp_train.batch.media import RENAMED, holds_pixels
from sp_train.models.sharding import accepts

Pixels = dict[str, Any]


class Noise(NamedTuple):
    """An image, a video or an audio clip. Equal ones have equal values."""

    height: int  # in patches
    width: int
    frames: int = 1

    def values(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=torch.Generator().manual_seed(hash(self) % 2**31))


Form = Callable[[Sequence[Sequence[Noise]]], Pixels]  # from the media of each row

# A processor's settings that its tower must share, by the tower's names for them where those differ.
SHARED = {
    "patch_size": (),
    "encoder_patch_size": ("patch_size",),
    "temporal_patch_size": (),
    "merge_size": ("spatial_merge_size",),
    "pooling_kernel_size": (),
    "downsample_factor": (),
    "downsample_mode": (),
    "tile_size": ("image_size",),
}
# Its limits, lowered so that it makes a few dozen tokens of an image, and not thousands.
LIMITS = {
    "max_soft_tokens": 70,  # the least that it takes
    "min_image_tokens": 1,
    "min_num_patches": 4,
    "max_crops": 2,
    "max_slice_nums": 2,
    "overlap_margins": [1, 1],
    "video_target_num_patches": 16,
    "draw_on_frames": False,  # which needs a font
}
# What some classes leave to their saved settings.
UNSET = {"do_rescale": True, "rescale_factor": 1 / 255, "norm_mean": [0.5] * 3, "norm_std": [0.5] * 3}
MOST_VALUES = 2**22  # in the pixel tensors of one image, or of eight frames


def media_forms(model: PreTrainedModel, modality: str) -> Iterator[Form]:
    """First its own processor, and then the usual forms. The model may take none of them."""
    with suppress(Exception):  # it has no processor, or one that cannot be fitted to a shrunken tower
        yield partial(_processed, model, modality, fitted(_processor(model.config, modality), model.config))
    patch, frames = setting(model.config, "patch_size") or 14, setting(model.config, "temporal_patch_size") or 1
    if accepts(model, f"{modality}_grid_thw"):
        for shape in ((3 * frames * patch**2,), (3 * patch**2,), (3, patch, patch)):
            yield partial(_flat_patches, modality, shape)
    side = setting(model.config, "image_size") or 4 * patch
    if modality == "image":
        for tiles in ((), (1,), (2,), (3,)):
            yield partial(_stacked, model, (*tiles, 3, side, side))
        yield partial(_stacked, model, (6, 3 * patch**2))  # patches, for a model with no tower
    else:
        yield partial(_stacked_frames, (3, side, side))


def _processed(model: PreTrainedModel, modality: str, processor: Any, rows: Sequence[Sequence[Noise]]) -> Pixels:
    patch = setting(model.config, "patch_size") or 14

    def drawn(one: Noise) -> Tensor:
        return (256 * one.values(one.frames, 3, one.height * patch, one.width * patch)).to(torch.uint8)

    if modality == "image":
        made = processor(images=[[drawn(one)[0] for one in row] for row in rows], return_tensors="pt")
    else:
        videos = [drawn(one) for row in rows for one in row]
        times = [{"total_num_frames": len(x), "fps": 1.0, "frames_indices": list(range(len(x)))} for x in videos]
        made = processor(videos=videos, video_metadata=times, do_sample_frames=False, return_tensors="pt")
    pixels = {
        RENAMED.get(name, name): value for name, value in made.items() if accepts(model, name) and value is not None
    }
    large = {name: value for name, value in pixels.items() if holds_pixels(name) and value.is_floating_point()}
    if (
        not 0
        < sum(map(Tensor.numel, large.values()))
        <= MOST_VALUES * sum(-(one.frames // -8) for row in rows for one in row)
    ):
        raise ValueError(f"the processor makes {[tuple(x.shape) for x in large.values()]} pixels")
    return pixels | {name: value.to(model.dtype) for name, value in large.items()}


def _flat_patches(modality: str, shape: tuple[int, ...], rows: Sequence[Sequence[Noise]]) -> Pixels:
    media = [one for row in rows for one in row]
    grids = torch.tensor([[one.frames, one.height, one.width] for one in media])
    pixels = torch.cat([one.values(one.frames * one.height * one.width, *shape) - 0.5 for one in media])
    return {"pixel_values" if modality == "image" else "pixel_values_videos": pixels, f"{modality}_grid_thw": grids}


def _stacked(model: PreTrainedModel, shape: tuple[int, ...], rows: Sequence[Sequence[Noise]]) -> Pixels:
    pixels = torch.stack([one.values(*shape) - 0.5 for row in rows for one in row])
    sizes = {"image_sizes": torch.tensor([shape[-2:]] * len(pixels))} if accepts(model, "image_sizes") else {}
    masks = {"pixel_mask": pixels[..., 0, :, :] > -1} if accepts(model, "pixel_mask") else {}
    return {"pixel_values": pixels, **sizes, **masks}


def _stacked_frames(shape: tuple[int, ...], rows: Sequence[Sequence[Noise]]) -> Pixels:
    return {"pixel_values_videos": torch.stack([one.values(one.frames, *shape) - 0.5 for row in rows for one in row])}


def _processor(config: PreTrainedConfig, modality: str) -> Any:
    """The one saved with the model, if it is on this machine. Otherwise its type's class."""
    with suppress(OSError, ValueError):
        if config.name_or_path:
            auto = getattr(transformers, f"Auto{modality.title()}Processor")
            return auto.from_pretrained(config.name_or_path, local_files_only=True, trust_remote_code=False)
    return processor_class(config, modality)


def processor_class(config: PreTrainedConfig, modality: str) -> Any:
    found = getattr(transformers, f"{modality.upper()}_PROCESSOR_MAPPING")[type(config)]
    kinds = [found.get("torchvision"), *found.values()] if isinstance(found, dict) else [found]  # by backend
    return next(kind for kind in kinds if kind and not getattr(kind, "is_dummy", False))


def fitted(processor: Any, config: PreTrainedConfig) -> Any:
    """An image or video processor like this one, or of this class, for the shrunken tower of `config`."""
    if isinstance(processor, type):
        processor = processor(**{"draw_on_frames": False} if hasattr(processor, "draw_on_frames") else {})
    settings = processor.to_dict()
    for name, others in SHARED.items():
        if isinstance(settings.get(name), int | str) and (value := setting(config, name, *others)):
            settings[name] = value
    settings |= {name: limit for name, limit in LIMITS.items() if name in settings}
    if "max_patches" in settings and "merge_size" not in settings:  # it means tiles
        settings["max_patches"] = 2
    patch, side = setting(config, "patch_size") or 14, setting(config, "image_size")
    for name in ("size", "crop_size"):
        size = {key: value for key, value in dict(settings.get(name) or {}).items() if value}
        if "merge_size" in settings and size.keys() == {"shortest_edge", "longest_edge"}:  # these are areas
            settings[name] = {"shortest_edge": (4 * patch) ** 2, "longest_edge": (24 * patch) ** 2}
        elif size and side and not any(key.startswith("max_") for key in size):
            settings[name] = dict.fromkeys(size, side)
    settings |= {name: value for name, value in UNSET.items() if getattr(processor, name, value) is None}
    if "scale_resolution" in settings:
        settings["scale_resolution"] = 8 * patch
    if "image_grid_pinpoints" in settings and hasattr(config, "image_grid_pinpoints"):
        settings["image_grid_pinpoints"] = config.image_grid_pinpoints
    if "high_res_size" in settings:
        settings["high_res_size"] = dict.fromkeys(("height", "width"), config.high_res_vision_config.image_size)
    return type(processor).from_dict(settings)


def setting(config: PreTrainedConfig, *names: str) -> Any:
    """The tower's, or else the whole model's. Of a height and a width, the first."""
    tower = getattr(config, "vision_config", None)
    parts = tower, *(getattr(tower, name) for name in getattr(tower, "sub_configs", ())), config
    value = next(filter(None, (getattr(part, name, None) for part in parts for name in names)), None)
    return value[0] if isinstance(value, list | tuple) else value
