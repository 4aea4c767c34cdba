"""Divides one step's samples into micro-batches by a token budget. The step's gradient is the same for any division.

The engine reduces gradients after every backward, so the groups work in rounds of one micro-batch each, and a round
lasts as long as its most expensive one.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sp_train.data.packing import pack
from sp_train.layout.assignment import assign


@dataclass(frozen=True)
class Regrouping:
    lengths: Sequence[int]  # of every sample in the data set
    budget: int  # a sample that is longer runs alone
    groups: int
    cost: Callable[[int], float]  # of a sample of this length

    def __call__(self, samples: list[int]) -> list[list[int]]:
        """Whole rounds of micro-batches, as few as fit. Those of like cost share a round, and some may be empty."""
        tokens = {sample: int(self.lengths[sample]) for sample in samples}
        costs = {sample: self.cost(length) for sample, length in tokens.items()}
        tightest = list(pack(sorted(tokens.items(), key=lambda pair: -pair[1]), self.budget))
        count = math.ceil(len(tightest) / self.groups) * self.groups

        def fits(micro_batches: list[list[int]]) -> bool:
            return all(len(own) < 2 or sum(map(tokens.__getitem__, own)) <= self.budget for own in micro_batches)

        # Equal costs are best. Where those overrun the budget, equal tokens may not, and the tightest packing cannot.
        choices = [_balanced(costs, count), _balanced(tokens, count)]
        chosen = next((choice for choice in choices if fits(choice)), tightest + [[]] * (count - len(tightest)))
        return sorted(chosen, key=lambda own: sum(map(costs.__getitem__, own)))


def _balanced(weights: dict[int, float] | dict[int, int], count: int) -> list[list[int]]:
    micro_batches: list[list[int]] = [[] for _ in range(count)]
    for sample, index in zip(weights, assign(list(weights.values()), count), strict=True):
        micro_batches[index].append(sample)
    return micro_batches
