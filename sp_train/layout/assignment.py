"""Load balancing, for pieces of a sequence, images and samples alike."""

import heapq
from collections.abc import Sequence


def assign(costs: Sequence[float], bins: int, capacity: int | None = None) -> list[int]:
    """Greedy longest-first assignment. Returns a bin for each cost, with at most `capacity` items in a bin.

    With no capacity, no bin's load passes the mean by more than one item.
    """
    chosen, counts = [0] * len(costs), [0] * bins
    loads = [(0.0, index) for index in range(bins)]
    for item in sorted(range(len(costs)), key=costs.__getitem__, reverse=True):
        load, index = heapq.heappop(loads)
        chosen[item] = index
        counts[index] += 1
        if counts[index] != capacity:
            heapq.heappush(loads, (load + costs[item], index))
    return chosen
