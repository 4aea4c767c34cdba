"""Keeps the ranks of a group on the same tokens: all draw the same random numbers, and one decides for each row."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import StoppingCriteriaList

from sp_train.comm.collectives import all_gather
from sp_train.comm.groups import Group
from sp_train.memory.randomness import RandomState


@contextmanager
def first_ranks_randomness(group: Group, device: torch.device) -> Iterator[None]:
    """Inside, all ranks draw what the first would. Those that were seeded otherwise then get their own state back."""
    before = RandomState(device)
    generators: list[Any] = [torch] if device.type == "cpu" else [torch, torch.get_device_module(device)]
    alike = True
    for generator in generators:
        own = generator.get_rng_state()
        first = _from_deciding_ranks(own.to(device), None, group).cpu()
        alike &= torch.equal(own, first)
        generator.set_rng_state(first)
    try:
        yield
    finally:
        if not alike:
            before.restore()


class AgreedStop(StoppingCriteriaList):
    """One rank decides each row's token and stop. Otherwise a clock, or a kernel's last bit, could part the ranks.

    That is the first rank, unless each rank has the logits of its own rows alone.
    """

    def __init__(self, criteria: StoppingCriteriaList, group: Group) -> None:
        super().__init__(criteria)
        self.group = group
        self.row_counts: list[int] | None = None  # how many rows each rank decides.

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        done = super().__call__(input_ids, scores, **kwargs)
        verdicts = torch.stack([input_ids[:, -1], done], 1)
        agreed = _from_deciding_ranks(verdicts, self.row_counts, self.group)
        input_ids[: len(agreed), -1], done[: len(agreed)] = agreed.unbind(1)  # any further rows were only scored
        return done


def _from_deciding_ranks(integers: Tensor, counts: list[int] | None, group: Group) -> Tensor:
    """Each rank's run of `counts` rows, or with no `counts` all the first rank's."""
    counts = counts or [len(integers)] + [0] * (group.size - 1)
    first = sum(counts[: group.rank])
    own = integers[first : first + counts[group.rank]].to(torch.int32)  # which every back end moves
    return all_gather(own, counts, group).to(integers)
