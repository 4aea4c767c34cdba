"""Runs the model's own tower on this rank's pieces, by chunks, so that its memory does not grow with a video."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer

from sp_train.batch.media import Division, Piece, PixelShare
from sp_train.comm.collectives import gather_integers
from sp_train.comm.groups import Group
from sp_train.compat.towers import checkpoints_reentrantly, input_embeddings_in
from sp_train.errors import UnsupportedModelError
from sp_train.models.media.lockstep import most_anywhere, tower_modules, tower_parts
from sp_train.models.media.towers import PIXELS, Inputs, Tower
from sp_train.models.parts import is_checkpointed

# Pixel values in a chunk. On an accelerator that is 22,000 patches of Qwen3-VL, or 14 images of Gemma 3.
ACCELERATOR_CHUNK = 2**25
CPU_CHUNK = 2**23
AUDIO_WEIGHT = 8  # a spectrogram's first convolutions are wide, so a chunk has fewer values: 5 minutes on a GPU


@dataclass(frozen=True)
class Encoded:
    """This rank's features of pictures, or of audio, and what it knows of the group's, which are numbered in order."""

    features: Tensor  # [own features, levels, hidden]
    held: list[Tensor]  # for each rank, the numbers of its features
    numbers: Mapping[str, Tensor]  # for each modality that was encoded anywhere, the number for each of its tokens


def encode(
    towers: Sequence[Tower],
    backbone: Any,
    inputs: Inputs,
    share: PixelShare,
    present: Sequence[str],
    group: Group,
    device: torch.device,
) -> list[Encoded]:
    """Pictures and then audio, where any rank has to run their tower. `present` are this batch's own modalities."""
    division, modalities = share.division, [modality for tower in towers for modality in tower.modalities]
    recomputed = {audio: _recomputed_layers(backbone, audio) for audio in {m == "audio" for m in modalities}}
    needed = {
        modality: _chunk_count(tower, division, _chunk_limit(recomputed[modality == "audio"], modality, device))
        for tower in towers
        for modality in tower.modalities
        if modality in present
    }
    calls = dict(zip(modalities, most_anywhere([needed.get(m, 0) for m in modalities], backbone, group), strict=True))
    if any(calls.values()):
        _refuse_batch_statistics(backbone)

    encoded = []
    for audio in (False, True):  # apart, since only pictures have DeepStack's levels, and one tower may be frozen
        if not (wanted := [m for m, count in calls.items() if count and (m == "audio") == audio]):
            continue
        parts: list[Tensor] = []
        lengths: list[int] = []  # of this rank's pieces
        for tower in (tower for tower in towers if ("audio" in tower.modalities) == audio):
            count = max(calls[modality] for modality in tower.modalities)
            own = [piece for _, piece in sorted(share.pieces.items()) if piece.modality in tower.modalities]
            like = next((outline for outline in division.outlines if outline.modality in tower.modalities), None)
            for chunk in _chunks(own, count):
                # A rank with nothing to encode still runs the tower and its backward, for the engine's sake.
                run = partial(_run, tower, backbone, inputs, chunk or [tower.dummy(backbone, like)])
                if recomputed[audio] and count > 1:
                    run = partial(checkpoint, run, use_reentrant=False)
                features = run(torch.empty(0, device=device))  # which tells a checkpoint whose random state to replay
                parts += features if chunk else [features[0][:0]]
                lengths += [len(rows) for rows in features[: len(chunk)]]

        held = torch.cat(parts)
        for pixels in (inputs.get(PIXELS[m]) for m in wanted):
            # If pixels want gradients, every rank must send its features' back.
            held = depending_on(held, pixels) if isinstance(pixels, Tensor) else held
        encoded.append(_numbered(held, lengths, division, wanted, group))
    return encoded


def depending_on(tensor: Tensor, other: Tensor) -> Tensor:
    """The same values, with a backward that also runs `other`'s, on zeros."""
    return tensor + other[:0].sum().to(tensor) if other.requires_grad else tensor


def joined_ranges(starts: Sequence[int], lengths: Sequence[int]) -> Tensor:
    """`arange(start, start + length)` for each, end to end."""
    counts = torch.tensor(lengths, dtype=torch.int64)
    shifts = torch.tensor(starts, dtype=torch.int64) - (counts.cumsum(0) - counts)
    return torch.arange(sum(lengths)) + shifts.repeat_interleave(counts)


def _run(tower: Tower, backbone: Any, inputs: Inputs, pieces: list[Piece], on_device: Tensor) -> list[Tensor]:
    """Pixels stay on the host until their chunk's turn, in backward too."""
    pieces = [piece.map(lambda tensor: tensor.to(on_device.device, non_blocking=True)) for piece in pieces]
    with _no_needless_gradients(backbone):
        return list(tower.encode(backbone, pieces, inputs))


def _recomputed_layers(backbone: Any, audio: bool) -> list[nn.Module]:
    """The checkpointed layers for whose sake a chunk of this tower keeps only its features."""
    parts = tower_parts(backbone, audio)
    if layers := _layers_in(parts):
        return [layer for layer in layers if is_checkpointed(layer) and _is_trained(layer)]
    # Gemma 4's audio layers have no checkpoints of their own, so they go by the language model's.
    if audio and any(map(_is_trained, parts)):
        return [layer for layer in _layers_in([backbone.get_decoder()]) if is_checkpointed(layer)]
    return []


def _layers_in(parts: list[nn.Module]) -> list[nn.Module]:
    return [module for part in parts for module in part.modules() if isinstance(module, GradientCheckpointingLayer)]


def _chunk_limit(recomputed: list[nn.Module], modality: str, device: torch.device) -> float:
    if any(map(checkpoints_reentrantly, recomputed)):
        return math.inf  # it would hand the engine a gradient for each chunk, and ZeRO-2 takes only one
    return (CPU_CHUNK if device.type == "cpu" else ACCELERATOR_CHUNK) / (AUDIO_WEIGHT if modality == "audio" else 1)


def _chunk_count(tower: Tower, division: Division, limit: float) -> int:
    """For the rank with the most to encode."""
    loads: dict[int, list[int]] = {}
    for index, (outline, holder) in enumerate(zip(division.outlines, division.holders, strict=True)):
        if outline.modality in tower.modalities and division.originals[index] == index:
            loads.setdefault(holder, []).append(outline.cost)
    return max([1, *(min(len(costs), math.ceil(sum(costs) / limit)) for costs in loads.values())])


def _chunks(pieces: list[Piece], count: int) -> list[list[Piece]]:
    """`count` runs of about equal cost. Some may be empty."""
    chunks: list[list[Piece]] = [[] for _ in range(count)]
    before = [0, *accumulate(piece.outline.cost for piece in pieces)]
    for piece, cost in zip(pieces, before, strict=False):
        chunks[cost * count // before[-1]].append(piece)
    return chunks


def _numbered(features: Tensor, own: list[int], division: Division, modalities: list[str], group: Group) -> Encoded:
    """The ranks tell each other how many features their pieces gave."""
    indices = [
        [index for index in division.encoded_by(rank) if division.outlines[index].modality in modalities]
        for rank in range(group.size)
    ]
    padded = own + (own[-1:] or [0]) * (max(map(len, indices)) - len(own))
    everyone = gather_integers(padded, group) if padded else [[]] * group.size
    lengths = dict(sorted(pair for both in zip(indices, everyone, strict=True) for pair in zip(*both, strict=False)))
    starts = dict(zip(lengths, accumulate(lengths.values(), initial=0), strict=False))

    def numbers(pieces: list[int]) -> Tensor:
        return joined_ranges([starts[index] for index in pieces], [lengths[index] for index in pieces])

    pieces = list(zip(division.outlines, division.originals, strict=True))
    by_token = {m: numbers([original for outline, original in pieces if outline.modality == m]) for m in modalities}
    return Encoded(features, [numbers(held) for held in indices], by_token)


@contextmanager
def _no_needless_gradients(backbone: Any) -> Iterator[None]:
    """For checkpointing's sake, transformers makes every embedding's output want a gradient, a frozen tower's too.

    That tower would then keep its activations, and run a backward that changes nothing.
    """
    with ExitStack() as hooks:
        for part in tower_parts(backbone):
            for embedding in () if _is_trained(part) else input_embeddings_in(part):
                hooks.enter_context(embedding.register_forward_hook(_detach_leaf))
        yield


def _detach_leaf(module: nn.Module, arguments: tuple[object, ...], output: object) -> Tensor | None:
    return output.detach() if isinstance(output, Tensor) and output.is_leaf else None


def _is_trained(module: nn.Module) -> bool:
    return torch.is_grad_enabled() and any(parameter.requires_grad for parameter in module.parameters())


def _refuse_batch_statistics(backbone: Any) -> None:
    for module in tower_modules(backbone):
        if module.training and isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d):
            raise UnsupportedModelError(
                f"The tower's {type(module).__name__} would take its statistics from one rank's images only. "
                "Put the tower in eval() mode."
            )
