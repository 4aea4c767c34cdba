"""Multimodal rotary positions for a whole batch, worked out on the host by the model's own code."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from sp_train.batch.unpadded import UnpaddedBatch
from sp_train.errors import SequenceParallelError

GRIDS = ("image_grid_thw", "video_grid_thw")


def multimodal_positions(backbone: Any, inputs: Mapping[str, Any], unpadded: UnpaddedBatch) -> Tensor | None:
    """`[3, batch, tokens]`: what each document would get alone. None where the usual or the given positions hold.

    As the model does, it leaves `backbone.rope_deltas`, `[batch, 1]`: a row's next position less its real tokens.
    """
    given = inputs.get("position_ids")
    has_media = any(inputs.get(name) is not None for name in GRIDS)
    if not has_media or inputs.get("input_ids") is None or (given is not None and given.ndim == 3):
        return None

    # One row holds all documents, each behind a text token that parts it from the last and shows where it starts.
    documents = torch.arange(len(unpadded.cu_seqlens) - 1)
    spacers, places = (
        unpadded.cu_seqlens[:-1] + documents,
        torch.arange(len(unpadded)) + unpadded.per_token(documents + 1),
    )

    def spaced(values: Tensor | None) -> Tensor | None:
        if values is None:
            return None
        row = torch.zeros(len(unpadded) + len(documents), dtype=torch.int64)
        return row.index_copy_(0, places, values.to("cpu", torch.int64).flatten()[unpadded.flat_index])[None]

    names = inspect.signature(backbone.compute_3d_position_ids).parameters
    arguments = {name: _on_host(inputs.get(name)) for name in (*GRIDS, "second_per_grid_ts") if name in names}
    arguments |= {name: spaced(inputs.get(name)) for name in ("input_ids", "mm_token_type_ids")}
    try:
        counted = backbone.compute_3d_position_ids(inputs_embeds=None, attention_mask=None, cache=None, **arguments)
    except (RuntimeError, StopIteration, TypeError, IndexError) as error:
        raise SequenceParallelError(
            f"The image and video tokens that mm_token_type_ids marks do not match {' and '.join(GRIDS)}. "
            "Pass all three as the processor made them, and do not truncate inside an image or a video."
        ) from error
    if counted is None:
        return None

    along = counted[:, 0].T  # [tokens and spacers, 3]
    positions = unpadded.spread(along[places] - unpadded.per_token(along[spacers, 0] + 1)[:, None]).permute(2, 0, 1)
    deltas = positions.amax((0, 2)) + 1 - unpadded.real.sum(1)
    backbone.rope_deltas = deltas[:, None].to(inputs["input_ids"].device)
    return positions


def _on_host(value: Any) -> Any:
    return value.cpu() if isinstance(value, Tensor) else value
