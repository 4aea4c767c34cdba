"""A mask as the sum of a few range masks. Each term is a few large kernel calls, and they merge by log-sum-exp."""

from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from sp_train.layout.ranges import Ranges


@dataclass(frozen=True)
class Mask:
    """A query sees its range in each of the `terms`. Its ranges share no key, and any of them may be empty.

    A prefix tree is "my own segment, causal" plus "my ancestors, whole".
    """

    terms: tuple[Ranges, ...]

    @staticmethod
    def of(mask: "Mask | Ranges") -> "Mask":
        return mask if isinstance(mask, Mask) else Mask((mask,))

    def __len__(self) -> int:
        return len(self.terms[0])

    def __getitem__(self, queries: Tensor | slice) -> "Mask":
        return Mask(tuple(term[queries] for term in self.terms))

    @property
    def work(self) -> Tensor:
        """How many keys each query sees."""
        return reduce(torch.add, (term.work for term in self.terms))

    def union(self) -> Ranges:
        """The keys that any query sees in any term, as sorted and disjoint ranges."""
        return Ranges.cat([term.union() for term in self.terms]).union()

    def split_at_diagonal(self) -> "Mask":
        """The same mask, in terms that take fewer kernel calls.

        Where the tokens of an image see each other, a causal mask is a staircase, and each step would be a call. Cut
        along the diagonal, it is "causal" plus "the rest of my image": two calls for any number of images.
        """
        return Mask(tuple(part for term in self.terms for part in _split_at_diagonal(term)))


def _split_at_diagonal(term: Ranges) -> tuple[Ranges, ...]:
    if not (steps := _count_steps(term)):
        return (term,)
    # The diagonal runs through the inner corners of the steps. So queries and keys need not be numbered alike.
    index = torch.arange(len(term))
    reach = (term.hi - index).masked_fill(term.hi == term.lo, int(term.hi.max()))
    diagonal = (reach.flip(0).cummin(0).values.flip(0) + index).clamp(term.lo, term.hi)
    parts = Ranges(term.lo, diagonal), Ranges(diagonal, term.hi)
    return parts if sum(map(_count_steps, parts)) < steps else (term,)


def _count_steps(term: Ranges) -> int:
    """The queries that share keys with the one before them, and reach more than one key further."""
    lo, hi = term.lo, term.hi
    return int(((hi.diff() > 1) & (lo[1:] < hi[:-1]) & (lo[:-1] < hi[:-1])).count_nonzero())
