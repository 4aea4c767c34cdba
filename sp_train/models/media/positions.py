"""Multimodal rotary positions for a whole batch, worked out on the host by the model's own code."""

import inspect
import logging
from collections.abc import Mapping
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from sp_train.batch.unpadded import UnpaddedBatch
from sp_train.errors import SequenceParallelError

logger = logging.getLogger("sp_train")

GRIDS = ("image_grid_thw", "video_grid_thw")
PER_TOKEN = ("input_ids", "mm_token_type_ids")
UNUSED = ("inputs_embeds", "attention_mask", "cache", "past_key_values")  # of `compute_3d_position_ids`


def multimodal_positions(backbone: Any, inputs: Mapping[str, Any], unpadded: UnpaddedBatch) -> Tensor | None:
    """`[axes, batch, tokens]`: what each document would get alone. None where the usual or the given positions hold.

    As the model does, it leaves `backbone.rope_deltas`, `[batch, 1]`: a row's next position less its real tokens.
    """
    if (arguments := _describing_media(backbone, inputs)) is None:
        return None
    # One row holds all documents, each behind a text token that parts it from the last and shows where it starts.
    documents = torch.arange(len(unpadded.cu_seqlens) - 1)
    spacers = unpadded.cu_seqlens[:-1] + documents
    places = torch.arange(len(unpadded)) + unpadded.per_token(documents + 1)
    row = torch.zeros(len(unpadded) + len(documents), dtype=torch.int64)
    tokens = {name: row.index_copy(0, places, x)[None] for name, x in _real_tokens(inputs, unpadded).items()}
    if (counted := _counted(backbone, arguments | tokens)) is None:
        return None
    along = counted[:, 0].T  # [tokens and spacers, axes]
    return _spread(along[places] - unpadded.per_token(along[spacers, 0] + 1)[:, None], backbone, inputs, unpadded)


def positions_by_document(backbone: Any, inputs: Mapping[str, Any], unpadded: UnpaddedBatch) -> Tensor | None:
    """The same for a model whose axes do not all count on from the text before an image. Each document gets a row."""
    if (arguments := _describing_media(backbone, inputs)) is None:
        return None
    lengths = unpadded.cu_seqlens.diff().tolist()
    tokens = _real_tokens(inputs, unpadded) | {"attention_mask": torch.ones(len(unpadded), dtype=torch.int64)}
    rows = {name: pad_sequence(list(x.split(lengths)), batch_first=True) for name, x in tokens.items()}
    if (counted := _counted(backbone, arguments | rows)) is None:
        return None
    return _spread(counted[:, rows["attention_mask"].bool()].T, backbone, inputs, unpadded)


def _describing_media(backbone: Any, inputs: Mapping[str, Any]) -> dict[str, Any] | None:
    """The arguments of the model's rule for positions, without the tokens. None if that rule does not apply."""
    given = inputs.get("position_ids")
    names = inspect.signature(backbone.compute_3d_position_ids).parameters
    arguments = {name: None if name in (*PER_TOKEN, *UNUSED) else _on_host(inputs, name) for name in names}
    has_media = any(isinstance(value, Tensor) for value in arguments.values())
    if not has_media or inputs.get("input_ids") is None or (given is not None and given.ndim == 3):
        return None
    return {name: value for name, value in arguments.items() if name != "kwargs"}


def _real_tokens(inputs: Mapping[str, Any], unpadded: UnpaddedBatch) -> dict[str, Tensor]:
    given = [name for name in PER_TOKEN if inputs.get(name) is not None]
    return {name: inputs[name].to("cpu", torch.int64).flatten()[unpadded.flat_index] for name in given}


def _counted(backbone: Any, arguments: dict[str, Any]) -> Tensor | None:
    try:
        return backbone.compute_3d_position_ids(**arguments)
    except (RuntimeError, StopIteration, TypeError, IndexError) as error:
        tables = [name for name in arguments if name.endswith(("grid_thw", "sizes", "sizes_videos"))]
        raise SequenceParallelError(
            f"The image and video tokens that mm_token_type_ids marks do not match {' and '.join(tables)}. "
            "Pass them all as the processor made them, and do not truncate inside an image or a video."
        ) from error


def omni_positions(backbone: Any, inputs: Mapping[str, Any], unpadded: UnpaddedBatch) -> Tensor | None:
    """The same for Qwen's Omni thinkers. Their times may be fractions, so each document is counted from 0, alone."""
    given = inputs.get("position_ids")
    has_media = any(inputs.get(name) is not None for name in GRIDS)
    # Also for text alone, the model counts only the tokens that the mask leaves in.
    if inputs.get("input_ids") is None or (given is not None and (given.ndim == 3 or not has_media)):
        return None
    if given is None and inputs.get("attention_mask") is None and not unpadded.packed:
        return None  # with no mask, the model counts every token as text

    config, ids, mask = backbone.config, unpadded.pick(inputs["input_ids"]), inputs.get("feature_attention_mask")
    images, videos, seconds = (_on_host(inputs, name) for name in (*GRIDS, "video_second_per_grid"))
    frames = None if mask is None else mask.sum(1).cpu()

    def before(token: int) -> Tensor:
        """How often it occurs before each document, and in all."""
        return torch.searchsorted((ids == token).nonzero().flatten(), unpadded.cu_seqlens)

    def firsts(grids: Tensor | None, tokens: Tensor) -> list[int]:
        ends = tokens[:0] if grids is None else (grids.prod(1) // backbone.spatial_merge_size**2).cumsum(0)
        return torch.searchsorted(ends, tokens, right=True).tolist()

    image_tokens, video_tokens = before(config.image_token_id), before(config.video_token_id)
    image, video = firsts(images, image_tokens), firsts(videos, video_tokens)
    clip, borders = before(config.audio_start_token_id).tolist(), unpadded.cu_seqlens.tolist()
    counted = []
    for at, (start, stop) in enumerate(pairwise(borders)):
        if image[at] == image[at + 1] and video[at] == video[at + 1]:  # audio alone counts as text does
            counted.append(torch.arange(stop - start).expand(3, -1))
            continue
        row = ids[None, start:stop]
        has_track = (row[:, :-1] == config.vision_start_token_id) & (row[:, 1:] == config.audio_start_token_id)
        try:
            positions, _ = backbone.get_rope_index(
                row,
                _rest(images, image[at]),
                _rest(videos, video[at]),
                torch.ones_like(row),
                bool(inputs.get("use_audio_in_video")) and bool(has_track.any()),
                _rest(frames, clip[at]),
                _rest(seconds, video[at]),
            )
        except (RuntimeError, ValueError, TypeError, IndexError) as error:
            raise SequenceParallelError(
                f"The media tokens do not match {', '.join(GRIDS)}, video_second_per_grid and feature_attention_mask. "
                "Pass them as the processor made them, with use_audio_in_video=True if it read the videos' sound, and "
                "do not truncate inside an image, a video or an audio clip."
            ) from error
        counted.append(positions[:, 0])
    return _spread(torch.cat(counted, 1).T, backbone, inputs, unpadded)


def _spread(along: Tensor, backbone: Any, inputs: Mapping[str, Any], unpadded: UnpaddedBatch) -> Tensor:
    """From `[real tokens, axes]` to `[axes, batch, tokens]`, and to the backbone's `rope_deltas`."""
    positions = unpadded.spread(along).permute(2, 0, 1)
    deltas = positions.amax((0, 2)) + 1 - unpadded.real.sum(1)
    backbone.rope_deltas = deltas[:, None].to(inputs["input_ids"].device)
    return positions


def _rest(values: Tensor | None, first: int) -> Tensor | None:
    return None if values is None else values[first:]


def _on_host(inputs: Mapping[str, Any], name: str) -> Any:
    """Times may come as a list, which no engine casts."""
    value = inputs.get(name)
    if isinstance(value, list):
        return torch.tensor(value)
    if isinstance(value, Tensor) and value.dtype in (torch.bfloat16, torch.float16):
        _warn_of_rounding(name)
    return value.cpu() if isinstance(value, Tensor) else value


@cache
def _warn_of_rounding(name: str) -> None:
    logger.warning(
        "%s was rounded to half precision before it reached the model, so a long video's frames get other times than "
        "they will be served with. Leave it in float32, or pass it as a list, which FSDP does not cast.",
        name,
    )
