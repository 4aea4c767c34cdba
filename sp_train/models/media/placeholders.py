"""Brings each feature to the rank that holds its placeholder token. `marks` say where each modality's are."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from sp_train.batch.media import FEATURES
from sp_train.batch.partition import Partition
from sp_train.comm.routing import route
from sp_train.errors import SequenceParallelError
from sp_train.models.media.encoding import Encoded, depending_on
from sp_train.models.media.layout import Inputs
from sp_train.models.media.towers import levels_of


def read_marks(backbone: Any, ids: Tensor) -> dict[str, Tensor]:
    """Which of the flattened `ids` the model takes for each modality's placeholders."""
    image, video = backbone.get_placeholder_mask(ids.cpu(), inputs_embeds=ids.cpu())
    return {"image": image.flatten(), "video": video.flatten()}


def tokens_of(inputs: Inputs) -> Tensor:
    return inputs["input_ids"] if inputs.get("inputs_embeds") is None else inputs["inputs_embeds"]


def own_features(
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


def tied_to_embeddings(unused: list[Tensor], backbone: Any, inputs: Inputs, partition: Partition) -> dict[str, Any]:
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


def features_of_caller(inputs: Inputs, known: Sequence[str], pixel_keys: Sequence[str]) -> dict[str, Sequence[Tensor]]:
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
    filled = placeholder_indices(marks, counts)
    whole = torch.cat([features for modality in marks for features in parts.get(modality, ())])
    ordered, rows = filled.sort()
    return whole[rows[torch.searchsorted(ordered, flat_index)].to(whole.device)]


def _numbers_by_token(marks: Mapping[str, Tensor], numbers: Mapping[str, Tensor]) -> Tensor:
    """For each flat index that holds a placeholder, the number of its feature."""
    flat_index = placeholder_indices(marks, {modality: len(values) for modality, values in numbers.items()})
    by_token = torch.zeros_like(next(iter(marks.values())), dtype=torch.int64)
    return by_token.index_copy_(
        0, flat_index, torch.cat([numbers[modality] for modality in marks if modality in numbers])
    )


def placeholder_indices(marks: Mapping[str, Tensor], features: Mapping[str, int]) -> Tensor:
    """The flat index of each feature's token, given how many features each modality has."""
    for modality, mark in marks.items():
        if (tokens := int(mark.sum())) != features.get(modality, 0):
            raise SequenceParallelError(
                f"The batch has {tokens} {modality} tokens, which do not match its {features.get(modality, 0)} "
                f"{modality} features. Pass the ids and pixels that the processor made together, and do not truncate "
                "inside an image, a video or an audio clip."
            )
    return torch.cat([mark.nonzero().flatten() for mark in marks.values()])
