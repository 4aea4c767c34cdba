"""Checks that the ranks of a group were handed the same thing, so that a difference is an error and not a hang."""

import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from sp_train.comm.collectives import gather_integers
from sp_train.comm.groups import Group

SLOTS = 64  # entries share slots by name, so that ranks with different entries still send equally much
SAMPLED = 1 << 16  # values of a floating-point tensor that are compared


def disagreement(entries: Mapping[str, Any], group: Group) -> str | None:
    """Says which `entries` differ between which ranks, or None. One small collective; one verdict for all."""
    if group.size == 1:
        return None
    slots = {name: zlib.crc32(name.encode()) % SLOTS for name in entries}
    mine = [0] * SLOTS
    for name, value in entries.items():
        mine[slots[name]] ^= zlib.crc32(repr((name, _fingerprint(value))).encode())
    first, *others = gather_integers(mine, group)
    for rank, other in enumerate(others, start=1):
        if other != first:
            names = [name for name, slot in slots.items() if other[slot] != first[slot]]
            offset = group.index * group.size
            return f"ranks {offset} and {offset + rank} differ in {', '.join(names) or 'an entry that this rank lacks'}"
    return None


def _fingerprint(value: Any) -> Any:
    if isinstance(value, Tensor):
        flat = value.detach().flatten()
        if flat.is_floating_point():  # pixels run to gigabytes; an odd stride meets every column of an image
            flat = flat[:: len(flat) // SAMPLED | 1].float().contiguous().view(torch.int32)
        weights = torch.arange(1, len(flat) + 1, device=flat.device) * 2654435761 % 2147483647
        return tuple(value.shape), int((flat * weights).sum())
    if isinstance(value, Mapping):
        return sorted((str(key), _fingerprint(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return [_fingerprint(item) for item in value]
    return value if isinstance(value, int | float | str | None) else type(value).__name__
