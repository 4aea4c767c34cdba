"""Checks that the ranks of a group were handed the same thing, so that a difference is an error and not a hang.

While they agree, a check is one collective of a few numbers and one wait for the device. Only when they don't do
they go on to find out where.
"""

import zlib
from collections.abc import Callable, Mapping, Sequence
from numbers import Real

import torch
import torch.distributed as dist
from torch import Tensor

from sp_train.arguments import ArgumentError
from sp_train.comm.device import wire_device
from sp_train.comm.failures import on_every_rank
from sp_train.comm.groups import Group
from sp_train.comm.transfers import start_all_gather

SAMPLED = 1 << 16  # values that are compared of a tensor that is not compared whole
MOST_BYTES = 1 << 24  # of a boolean or 8-bit tensor that is compared whole. Larger ones are pixels or dense masks.
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Entries = Mapping[str, object]


def disagreement(entries: Entries, group: Group) -> str | None:
    """Says which `entries` differ between which ranks, or None. Every rank of the group gets the same answer."""
    if group.size == 1 or _same_digest(_gather(entries, [], group)):
        return None
    return _difference(entries, group)


def gather_sizes(describe: Callable[[], tuple[Sequence[int], Entries]], count: int, group: Group) -> list[list[int]]:
    """Every rank's `count` sizes, from a collective that also checks the call that needs them.

    `describe` returns this rank's sizes, and the entries that must be the same on all ranks. If it raises an
    `ArgumentError` on any rank, or the entries differ, all ranks raise.
    """
    if group.size == 1:
        return [list(describe()[0])]
    try:
        failed, (sizes, entries) = False, describe()
    except ArgumentError:
        failed, sizes, entries = True, [0] * count, {}
    rows = _gather(entries, [failed, *sizes], group)
    if any(row[1] for row in rows):
        on_every_rank(describe, group.handle)
    if not _same_digest(rows):
        raise ArgumentError(f"Every rank of the group must make the same call, but {_difference(entries, group)}.")
    return [row[2:] for row in rows]


def _gather(entries: Entries, numbers: Sequence[int], group: Group) -> list[list[int]]:
    """For each rank, the digest of its entries and then its numbers."""
    digest = _digest(entries)
    mine = torch.cat([digest[None], _upload(torch.tensor(numbers, dtype=torch.int64, device="cpu"), digest.device)])
    return start_all_gather(_upload(mine[None], wire_device(group.handle)), group).wait().tolist()


def _same_digest(rows: list[list[int]]) -> bool:
    return len({row[0] for row in rows}) == 1


def _difference(entries: Entries, group: Group) -> str:
    def digests() -> tuple[int, dict[str, int]]:
        return dist.get_rank(), {name: int(_digest(value)) for name, value in entries.items()}

    (rank, first), *others = on_every_rank(digests, group.handle)
    other_rank, other = next((peer, theirs) for peer, theirs in others if theirs != first)
    names = [str(name) for name in first | other if first.get(name) != other.get(name)]
    return f"ranks {rank} and {other_rank} differ in {', '.join(names)}"


def _digest(value: object) -> Tensor:
    """One int64, which stays on the device of the value's tensors."""
    checksums: list[Tensor] = []
    outline = torch.tensor(zlib.crc32(repr(_outline(value, checksums)).encode()), device="cpu")
    device = next((checksum.device for checksum in checksums if checksum.device.type != "cpu"), outline.device)
    return _checksum(torch.stack([_upload(part, device) for part in (outline, *checksums)]))


def _outline(value: object, checksums: list[Tensor]) -> object:
    """All of `value` that the host knows. The checksums of its tensors are appended to `checksums`."""
    if isinstance(value, Tensor):
        if not value.is_meta:
            checksums.append(_checksum(_compared(value.detach())))
        return tuple(value.shape)
    if isinstance(value, Mapping):
        return [(str(key), _outline(value[key], checksums)) for key in sorted(value, key=str)]
    if isinstance(value, list | tuple):
        return [_outline(item, checksums) for item in value]
    return value if isinstance(value, int | str | Real | torch.dtype | None) else type(value).__name__


def _compared(tensor: Tensor) -> Tensor:
    """The values to compare, as integers. One id, label or mask entry changes the plan, so those are taken whole."""
    is_content = tensor.is_floating_point() or (tensor.element_size() == 1 and tensor.numel() > MOST_BYTES)
    if not is_content:
        return tensor.flatten()
    # Pixels run to gigabytes, and are never copied. An odd stride meets every column of an image.
    sample = torch.arange(0, tensor.numel(), tensor.numel() // SAMPLED | 1, device=tensor.device)
    return tensor.view(_INTEGERS[tensor.element_size()]).take(sample)


def _checksum(values: Tensor) -> Tensor:
    weights = torch.arange(1, len(values) + 1, device=values.device) * 2654435761 % 2147483647
    return (values.long() * weights).sum()


def _upload(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy to an accelerator need not be waited for. A copy to the host must be."""
    return tensor.to(device, non_blocking=device.type != "cpu")
