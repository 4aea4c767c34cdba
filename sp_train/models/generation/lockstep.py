"""Keeps the ranks of a group on the same tokens: the first rank's random numbers, and the first rank's verdicts."""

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
        first = _from_first_rank(own.to(device), group).cpu()
        alike &= torch.equal(own, first)
        generator.set_rng_state(first)
    try:
        yield
    finally:
        if not alike:
            before.restore()


class AgreedStop(StoppingCriteriaList):
    """The first rank decides each token and each stop. Else a clock, or a kernel's last bit, could part the ranks."""

    def __init__(self, criteria: StoppingCriteriaList, group: Group) -> None:
        super().__init__(criteria)
        self.group = group

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        done = super().__call__(input_ids, scores, **kwargs)
        input_ids[:, -1], done = _from_first_rank(torch.stack([input_ids[:, -1], done]), self.group)
        return done.bool()


def _from_first_rank(integers: Tensor, group: Group) -> Tensor:
    rows = integers.to(torch.int32)  # which every back end moves
    counts = [len(rows)] + [0] * (group.size - 1)
    return all_gather(rows[: counts[group.rank]], counts, group).to(integers)
