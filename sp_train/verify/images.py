"""A small image of noise, as the arguments that a model takes it in."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from sp_train.models.sharding import accepts

Pixels = dict[str, Any]

# An image processor's settings that its tower must share, by the tower's names for them where those differ.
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
    "max_crops": 1,
    "max_slice_nums": 1,
    "overlap_margins": [1, 1],
}
MOST_VALUES = 2**22  # in an image's pixel tensors


def image_forms(model: PreTrainedModel, generator: torch.Generator) -> Iterator[Pixels]:
    """First what its image processor makes, and then the usual forms. The model may take none of them."""
    with suppress(Exception):  # it has no processor, or one that cannot be fitted to a shrunken tower
        pixels = _processed(model, generator)
        if 0 < sum(x.numel() for x in pixels.values() if isinstance(x, torch.Tensor)) <= MOST_VALUES:
            yield pixels
    yield from _usual_forms(model, generator)


def _processed(model: PreTrainedModel, generator: torch.Generator) -> Pixels:
    processor = _fitted(_image_processor(model.config), model.config)
    patch = _setting(model.config, "patch_size") or 14
    image = torch.randint(256, (8 * patch, 12 * patch, 3), generator=generator, dtype=torch.uint8).numpy()
    made = processor(images=[image], return_tensors="pt")
    return {name: value for name, value in made.to(model.dtype).items() if accepts(model, name)}


def _image_processor(config: PreTrainedConfig) -> Any:
    """The one saved with the model, if it is on this machine. Otherwise its type's, as its class sets it up."""
    with suppress(OSError, ValueError):
        if config.name_or_path:
            options = {"local_files_only": True, "trust_remote_code": False}
            return transformers.AutoImageProcessor.from_pretrained(config.name_or_path, **options)
    by_backend = transformers.IMAGE_PROCESSOR_MAPPING[type(config)]
    return next(kind for kind in by_backend.values() if kind and not getattr(kind, "is_dummy", False))()


def _fitted(processor: Any, config: PreTrainedConfig) -> Any:
    settings = processor.to_dict()
    for name, others in SHARED.items():
        if isinstance(settings.get(name), int | str) and (value := _setting(config, name, *others)):
            settings[name] = value
    settings |= {name: limit for name, limit in LIMITS.items() if name in settings}
    if "max_patches" in settings and "patch_size" not in settings:  # it means tiles
        settings["max_patches"] = 2
    patch, side = _setting(config, "patch_size") or 14, _setting(config, "image_size")
    for name in ("size", "crop_size"):
        size = {key: value for key, value in dict(settings.get(name) or {}).items() if value}
        if "merge_size" in settings and size.keys() == {"shortest_edge", "longest_edge"}:  # these are areas
            settings[name] = {"shortest_edge": (4 * patch) ** 2, "longest_edge": (12 * patch) ** 2}
        elif size and side and not any(key.startswith("max_") for key in size):
            settings[name] = dict.fromkeys(size, side)
    if "scale_resolution" in settings:
        settings["scale_resolution"] = 8 * patch
    if "high_res_size" in settings:
        settings["high_res_size"] = dict.fromkeys(("height", "width"), config.high_res_vision_config.image_size)
    return type(processor).from_dict(settings)


def _setting(config: PreTrainedConfig, *names: str) -> Any:
    """The tower's, or else the whole model's. Of a height and a width, the first."""
    tower = getattr(config, "vision_config", None)
    parts = tower, *(getattr(tower, name) for name in getattr(tower, "sub_configs", ())), config
    value = next(filter(None, (getattr(part, name, None) for part in parts for name in names)), None)
    return value[0] if isinstance(value, list | tuple) else value


def _usual_forms(model: PreTrainedModel, generator: torch.Generator) -> Iterator[Pixels]:
    setting, noise = partial(_setting, model.config), partial(torch.randn, generator=generator)
    patch, merge = setting("patch_size") or 14, setting("spatial_merge_size") or 2
    if accepts(model, "image_grid_thw"):  # a flat list of patches
        grid, frames = torch.tensor([[1, 2 * merge, 3 * merge]]), setting("temporal_patch_size") or 1
        for shape in ((3 * frames * patch**2,), (3 * patch**2,), (3, patch, patch)):
            yield {"pixel_values": noise((int(grid.prod()), *shape)), "image_grid_thw": grid}
    side = setting("image_size") or 4 * patch
    sizes = {"image_sizes": torch.tensor([[side, side]])} if accepts(model, "image_sizes") else {}
    for tiles in ((), (1,), (2,), (3,)):
        yield {"pixel_values": noise((1, *tiles, 3, side, side)), **sizes}
    yield {"pixel_values": noise((1, 6, 3 * patch**2))}  # patches, for a model with no tower


def count_features(model: PreTrainedModel, pixels: Pixels) -> int:
    """How many placeholders the image needs."""
    encode = (model.base_model if hasattr(model.base_model, "get_image_features") else model).get_image_features
    taken = inspect.signature(encode).parameters
    tower = getattr(model.config, "vision_config", None)
    choices = (name for name in taken if name.startswith("vision_feature"))
    defaults = {name: getattr(model.config, name, getattr(tower, name, None)) for name in choices}
    outputs = encode(**defaults, **{name: value for name, value in pixels.items() if name in taken})
    names = ("pooler_output", "last_hidden_state")
    features = next((value for name in names if (value := getattr(outputs, name, None)) is not None), outputs)
    return sum(part.numel() // part.shape[-1] for part in features)
