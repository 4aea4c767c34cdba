"""What a rank that is handed bare shards has to learn from the others."""

import zlib
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from sp_train.comm.collectives import all_gather, gather_integers
from sp_train.comm.groups import Group
from sp_train.operator.arguments import ArgumentError, Arguments

SLOTS = 24  # for digests. Fixed, because a rank with bad arguments has none and must send as much as the others.
MESSAGE_BYTES = 512


class Held(NamedTuple):
    """The sizes that may differ from rank to rank."""

    queries: int
    keys: int
    mask_rows: int  # of a 4D mask

    @classmethod
    def of(cls, given: Arguments) -> "Held":
        mask = given.attention_mask
        return cls(given.q.shape[1], given.k.shape[1], mask.shape[2] if mask is not None and mask.ndim == 4 else 0)


def exchange_lengths(given: Arguments, group: Group) -> list[Held]:
    """Every rank's sizes, in one collective that also carries each rank's verdict on its own arguments."""
    try:
        given.check(group.size)
    except ArgumentError as error:
        verdicts = gather_integers([1] * (1 + len(Held._fields) + SLOTS), group)
        _raise_everywhere([verdict[0] for verdict in verdicts], str(error), group)

    common = given.common()
    digests = [zlib.crc32(repr(value).encode()) for value in common.values()]
    everyone = gather_integers([0, *Held.of(given), *digests, *[0] * (SLOTS - len(digests))], group)
    if any(failed := [row[0] for row in everyone]):
        _raise_everywhere(failed, "", group)
    for name, column in zip(common, zip(*(row[-SLOTS:] for row in everyone), strict=True), strict=False):
        if len(set(column)) > 1:
            other = next(rank for rank, digest in enumerate(column) if digest != column[0])
            raise ArgumentError(f"Ranks 0 and {other} of the group differ in {name}. It must be the same on all.")
    return [Held(*row[1:-SLOTS]) for row in everyone]


def _raise_everywhere(failed: list[int], message: str, group: Group) -> NoReturn:
    messages = gather_integers(list(message.encode()[:MESSAGE_BYTES].ljust(MESSAGE_BYTES)), group)
    first = failed.index(1)
    where = "" if all(failed) else f" (On rank {first} of the group.)"
    raise ArgumentError(bytes(messages[first]).decode(errors="ignore").rstrip() + where) from None


def gather_padding(keep: Tensor, lengths: tuple[int, ...], device: torch.device, group: Group) -> Tensor:
    """The whole `[batch, tokens]` padding mask on the host, from each rank's columns."""
    return all_gather(keep.T.to(device, torch.int8), lengths, group).T.cpu().bool()
