"""Runs the model's own tower on this rank's pieces, by chunks, so that its memory does not grow with a video."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer

from sp_train.batch.media import EVERY_RANK, Division, Outline, Piece, PixelShare
from sp_train.comm.collectives import gather_integers
from sp_train.comm.groups import Group
from sp_train.compat.towers import checkpoints_reentrantly, input_embeddings_in
from sp_train.errors import UnsupportedModelError
from sp_train.models.media.layout import Inputs
from sp_train.models.media.lockstep import Calls, agree_on_calls, best_dummy, tower_parts
from sp_train.models.media.towers import Tower, VisionTower, WholeBatch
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
    towers: Sequence[Tower], backbone: Any, inputs: Inputs, share: PixelShare, group: Group, device: torch.device
) -> list[Encoded]:
    """Pictures and then audio, where any rank has to run their tower."""
    division = share.division
    recomputed = {audio: _recomputed_layers(backbone, audio) for audio in set(map(_is_for_audio, towers))}
    chunks, needed = {}, {}
    for tower in towers:
        limit = _chunk_limit(recomputed[_is_for_audio(tower)], _is_for_audio(tower), device)
        by_rank = _chunks_by_rank(tower, division, limit, group.size)
        chunks[tower] = by_rank[group.rank]
        for modality in tower.pixel_keys:
            dummy = best_dummy(outline for outline in division.outlines if outline.modality == modality)
            most_pieces = max((len(chunk) for own in by_rank for chunk in own), default=0)
            count = len(chunks[tower]) if dummy else 0
            needed[modality] = Calls(count, most_pieces, dummy, _is_irregular(tower), isinstance(tower, WholeBatch))
    agreed = agree_on_calls(list(needed.values()), backbone, group)
    calls = {modality: one for modality, one in zip(needed, agreed, strict=True) if one.count}

    encoded = []
    for audio in (False, True):  # apart, since only pictures have DeepStack's levels, and one tower may be frozen
        if not (wanted := [modality for modality in calls if (modality == "audio") == audio]):
            continue
        _refuse_batch_statistics(tower_parts(backbone, audio))
        features: dict[int, Tensor] = {}
        unused: list[Tensor] = []
        for tower in towers:
            own = [calls[modality] for modality in tower.pixel_keys if modality in wanted]
            for chunk, pieces in _filled(tower, backbone, chunks[tower], own, share):
                shared = len(chunk) == 1 and division.holders[chunk[0]] == EVERY_RANK
                splits = shared and isinstance(tower, VisionTower) and not _is_reentrant(recomputed[audio])
                run = partial(_run, tower, backbone, inputs, pieces, group if splits else None)
                if recomputed[audio] and any(one.count > 1 for one in own):
                    run = partial(checkpoint, run, use_reentrant=False)
                results = run(torch.empty(0, device=device))  # which tells a checkpoint whose random state to replay
                features |= zip(chunk, results, strict=False)
                unused += [rows[:0] for rows in results[len(chunk) :]]  # backward must pass the dummies' modules too

        # If pixels want gradients, every rank must send its features' back.
        pixels = [inputs.get(key) for tower in towers for m in wanted for key in tower.pixel_keys.get(m, ())]
        numbered = _numbered(features, unused, division, wanted, group)
        held = reduce(depending_on, [tensor for tensor in pixels if isinstance(tensor, Tensor)], numbered.features)
        encoded.append(replace(numbered, features=held))
    return encoded


def _filled(
    tower: Tower, backbone: Any, chunks: list[list[int]], agreed: list[Calls], share: PixelShare
) -> Iterator[tuple[list[int], list[Piece]]]:
    """Each call's own pieces, and all that it is handed. The engine needs a rank with none to run the tower too."""
    if (dummy := best_dummy(one.dummy for one in agreed if one.dummy)) is None:
        return
    blank = (tower.shrunken(backbone, dummy) if isinstance(tower, VisionTower) else dummy).blank()
    count, most_pieces = max(one.count for one in agreed), max(one.pieces for one in agreed)
    for chunk in (*chunks, *[[]] * (count - len(chunks))):
        fillers = most_pieces + 1 - len(chunk) if _is_irregular(tower) else int(not chunk)
        yield chunk, [share.pieces[index] for index in chunk] + [blank] * fillers


def depending_on(tensor: Tensor, other: Tensor) -> Tensor:
    """The same values, with a backward that also runs `other`'s, on zeros."""
    return tensor + other[:0].sum().to(tensor) if other.requires_grad else tensor


def joined_ranges(starts: Sequence[int], lengths: Sequence[int]) -> Tensor:
    """`arange(start, start + length)` for each, end to end."""
    counts = torch.tensor(lengths, dtype=torch.int64)
    shifts = torch.tensor(starts, dtype=torch.int64) - (counts.cumsum(0) - counts)
    return torch.arange(sum(lengths)) + shifts.repeat_interleave(counts)


def _run(
    tower: Any, backbone: Any, inputs: Inputs, pieces: list[Piece], among: Group | None, on_device: Tensor
) -> list[Tensor]:
    """Pixels stay on the host until their chunk's turn, in backward too."""
    pieces = [piece.map(lambda tensor: tensor.to(on_device.device, non_blocking=True)) for piece in pieces]
    with _no_needless_gradients(backbone):
        return list(tower.encode(backbone, pieces, inputs, among) if among else tower.encode(backbone, pieces, inputs))


def _is_for_audio(tower: Tower) -> bool:
    return "audio" in tower.pixel_keys


def _is_irregular(tower: Tower) -> bool:
    return isinstance(tower, VisionTower) and tower.irregular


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


def _is_reentrant(recomputed: list[nn.Module]) -> bool:
    return any(map(checkpoints_reentrantly, recomputed))


def _chunk_limit(recomputed: list[nn.Module], audio: bool, device: torch.device) -> float:
    if _is_reentrant(recomputed):
        return math.inf  # it would hand the engine a gradient for each chunk, and ZeRO-2 takes only one
    return (CPU_CHUNK if device.type == "cpu" else ACCELERATOR_CHUNK) / (AUDIO_WEIGHT if audio else 1)


def _chunks_by_rank(tower: Tower, division: Division, limit: float, ranks: int) -> list[list[list[int]]]:
    """The pieces of each call of each rank. All ranks make equally many, of which some may be empty."""
    held: dict[int, list[int]] = {rank: [] for rank in (*range(ranks), EVERY_RANK)}
    for index, (outline, holder) in enumerate(zip(division.outlines, division.holders, strict=True)):
        if outline.modality in tower.pixel_keys and division.originals[index] == index:
            held[holder].append(index)
    shared = held.pop(EVERY_RANK)
    outlines = division.outlines

    def calls(indices: list[int]) -> int:
        return min(len(indices), max(1, math.ceil(sum(outlines[index].cost for index in indices) / limit)))

    if not tower.mixes_outlines:
        alike = [[list(run) for _, run in groupby(own, outlines.__getitem__)] for own in held.values()]
        chunks = [[chunk for run in runs for chunk in _runs(run, outlines, calls(run))] for runs in alike]
        return [own + [[]] * (max(map(len, chunks)) - len(own)) for own in chunks]
    if limit == math.inf:
        return [[shared + own] if shared or any(held.values()) else [] for own in held.values()]
    count = max(map(calls, held.values()))
    return [[[index] for index in shared] + _runs(own, outlines, count) for own in held.values()]


def _runs(indices: list[int], outlines: Sequence[Outline], count: int) -> list[list[int]]:
    """`count` runs of about equal cost."""
    runs: list[list[int]] = [[] for _ in range(count)]
    *befores, total = accumulate((outlines[index].cost for index in indices), initial=0)
    for index, before in zip(indices, befores, strict=True):
        runs[before * count // total].append(index)
    return runs


def _numbered(
    features: dict[int, Tensor], unused: list[Tensor], division: Division, modalities: list[str], group: Group
) -> Encoded:
    """The ranks tell each other how many features their pieces gave. Of a shared piece, each keeps a part."""
    indices = [
        [index for index in division.encoded_by(rank) if division.outlines[index].modality in modalities]
        for rank in range(group.size)
    ]
    own = [len(features[index]) for index in indices[group.rank]]
    padded = own + (own[-1:] or [0]) * (max(map(len, indices)) - len(own))
    everyone = gather_integers(padded, group) if padded else [[]] * group.size
    lengths = dict(sorted(pair for both in zip(indices, everyone, strict=True) for pair in zip(*both, strict=False)))
    starts = dict(zip(lengths, accumulate(lengths.values(), initial=0), strict=False))

    def kept(index: int, rank: int) -> slice:
        if division.holders[index] != EVERY_RANK:
            return slice(0, lengths[index])
        return slice(lengths[index] * rank // group.size, lengths[index] * (rank + 1) // group.size)

    def numbers(parts: list[tuple[int, slice]]) -> Tensor:
        return joined_ranges([starts[index] + x.start for index, x in parts], [x.stop - x.start for _, x in parts])

    held = [numbers([(index, kept(index, rank)) for index in own]) for rank, own in enumerate(indices)]
    pieces = list(zip(division.outlines, division.originals, strict=True))
    by_token = {
        modality: numbers([(first, slice(0, lengths[first])) for one, first in pieces if one.modality == modality])
        for modality in modalities
    }
    rows = [features[index][kept(index, group.rank)] for index in indices[group.rank]]
    return Encoded(torch.cat(rows + unused), held, by_token)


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


def batch_norms(parts: Sequence[nn.Module]) -> list[nn.Module]:
    kinds = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d
    return [module for part in parts for module in part.modules() if isinstance(module, kinds)]


def _refuse_batch_statistics(parts: Sequence[nn.Module]) -> None:
    for module in batch_norms(parts):
        if module.training:
            raise UnsupportedModelError(
                f"The tower's {type(module).__name__} would take its statistics from one rank's media only. "
                "Put the tower in eval() mode."
            )
