"""The sequence that a rehearsal trains on: images or frames, then text, with a label on every token."""

import math

import torch
from torch import Tensor
from transformers import PreTrainedModel

from sp_train.models.sharding import accepts
from sp_train.planning.job import Job

FRAME_SIDE = 448  # pixels, for a tower that takes any size
PLACED_SIDE = 8  # tokens


def sample(job: Job, model: PreTrainedModel, tokens: int) -> dict[str, Tensor]:
    """On the host. The pixels are one value, expanded, so they take no memory there."""
    shape, config = job.shape, model.config
    special = [value for name, value in vars(config).items() if name.endswith(("_token_id", "_token_index"))]
    words = torch.tensor([token for token in range(min(shape.vocabulary, 1024)) if token not in special])
    ids = words[torch.randint(len(words), (1, tokens), generator=torch.Generator().manual_seed(0))]
    batch = {"input_ids": ids, "labels": ids.clone()}
    if shape.tower is None:
        return batch

    tower, gridded = shape.tower, accepts(model, "image_grid_thw")
    pixels = FRAME_SIDE if gridded else getattr(config.vision_config, "image_size", FRAME_SIDE)
    side = (pixels if isinstance(pixels, int) else pixels[0]) // tower.patch_side
    if placed := accepts(model, "image_position_ids"):  # Gemma 4's frames, of about 70 tokens
        side = PLACED_SIDE * math.isqrt(int(tower.patches))
    each = round(side**2 / tower.patches)
    stride = each if gridded else each + 1  # the frames of one grid, or images with a word between them
    frames = min(int(tokens * job.media_share), tokens - 2) // stride
    if frames < 1:
        return batch

    ids[0, 1 : 1 + frames * stride].view(frames, stride)[:, :each] = config.image_token_id
    for name in ("mm_token_type_ids", "token_type_ids"):
        if accepts(model, name):
            batch[name] = (ids == config.image_token_id).long()
    if gridded:
        batch["image_grid_thw"] = torch.tensor([[frames, side, side]])
        size = [frames * side**2, tower.pixels]
    elif placed:
        places = torch.cartesian_prod(torch.arange(side), torch.arange(side)).flip(1)
        batch["image_position_ids"], size = places.expand(frames, -1, -1), [frames, side**2, tower.pixels]
    else:
        rows = [1] if accepts(model, "pixel_attention_mask") else []
        size = [*rows, frames, 3, side * tower.patch_side, side * tower.patch_side]
    return batch | {"pixel_values": torch.ones(()).expand(size)}
