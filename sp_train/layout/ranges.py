"""Masks as ranges: each query sees one unbroken run of keys, so a mask costs O(n) and nothing is n by n."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Ranges:
    """Query `i` sees the keys `lo[i] <= j < hi[i]`. Both are int64 host tensors, with `lo <= hi`."""

    lo: Tensor
    hi: Tensor

    @staticmethod
    def cat(parts: Sequence["Ranges"]) -> "Ranges":
        return Ranges(torch.cat([part.lo for part in parts]), torch.cat([part.hi for part in parts]))

    def __len__(self) -> int:
        return len(self.lo)

    def __getitem__(self, queries: Tensor | slice) -> "Ranges":
        return Ranges(self.lo[queries], self.hi[queries])

    @property
    def work(self) -> Tensor:
        """How many keys each query sees."""
        return self.hi - self.lo

    def among(self, keys: Tensor) -> "Ranges":
        """The same mask over a sorted subset of the keys, numbered from 0. A range stays a range in any such subset."""
        return Ranges(torch.searchsorted(keys, self.lo.contiguous()), torch.searchsorted(keys, self.hi.contiguous()))

    def union(self) -> "Ranges":
        """The keys that any query sees, as sorted and disjoint ranges."""
        # Of neighbours that start alike, one that ends no later than the next adds nothing. That leaves few to sort.
        needed = self.hi > self.lo
        needed[:-1] &= (self.lo[:-1] != self.lo[1:]) | (self.hi[:-1] > self.hi[1:])
        seeing = self[needed.nonzero().flatten()]
        if not len(seeing):
            return seeing
        lo, order = sort(seeing.lo)
        reach = seeing.hi[order].cummax(0).values
        last = (lo[1:] > reach[:-1]).nonzero().flatten()
        return Ranges(torch.cat([lo[:1], lo[last + 1]]), torch.cat([reach[last], reach[-1:]]))

    def flatten(self) -> Tensor:
        """Every index of every range, end to end."""
        work = self.work
        return torch.arange(int(work.sum())) + (self.hi - work.cumsum(0)).repeat_interleave(work)


def is_sorted(positions: Tensor) -> bool:
    return not (positions[1:] < positions[:-1]).any()


def sort(positions: Tensor) -> tuple[Tensor, Tensor]:
    """A stable `torch.sort` that is quick on what is sorted already, as most positions are."""
    if is_sorted(positions):
        return positions.contiguous(), torch.arange(len(positions))
    values, order = positions.sort(stable=True)
    return values, order


def banded(
    cu_q: Sequence[int] | Tensor, cu_k: Sequence[int] | Tensor, left: int | None = None, right: int | None = None
) -> Ranges:
    """Packed documents with an inclusive window, aligned bottom-right. Causal is `right=0`."""
    cu_q, cu_k = (torch.as_tensor(cu, dtype=torch.int64, device="cpu") for cu in (cu_q, cu_k))
    lengths = cu_q.diff()
    start, end = cu_k[:-1].repeat_interleave(lengths), cu_k[1:].repeat_interleave(lengths)
    diagonal = torch.arange(len(start)) + end - cu_q[1:].repeat_interleave(lengths)
    lo = start if left is None else (diagonal - left).clamp(start, end)
    hi = end if right is None else (diagonal + right + 1).clamp(lo, end)
    return Ranges(lo, hi)


def search(sees: Callable[[Tensor], Tensor], own: Tensor, floor: Tensor, ceiling: Tensor) -> tuple[Tensor, Tensor]:
    """Finds each query's `(lo, hi)` within `[floor, ceiling)` by bisection, on the device that the arguments are on.

    `sees(keys)` says whether each query sees its entry of `keys`. Each is taken to see its `own` key, and one
    unbroken run around it: the caller checks that.
    """

    def farthest(hidden: Tensor, step: int) -> Tensor:
        # Most edges lie next to the query or at its document's border, so try both before bisecting.
        seen = own
        for guess in (own + step, hidden - step):
            seen, hidden = narrow(seen, hidden, guess)
        gaps = (hidden - seen).abs()
        if (widest := int(gaps.max())) > 8:
            # A window is equally wide for most queries. So each tries another width, and then all the widest that held.
            seen, hidden = narrow(seen, hidden, own + step * (own % (widest // 2)))
            width = ((seen - own).abs() * (gaps > 1)).max()
            for guess in (own + step * width, own + step * (width + 1)):
                seen, hidden = narrow(seen, hidden, guess)
            widest = int((hidden - seen).abs().max())
        for _ in range((widest - 1).bit_length()):
            seen, hidden = narrow(seen, hidden, (seen + hidden) >> 1)
        return seen

    def narrow(seen: Tensor, hidden: Tensor, guess: Tensor) -> tuple[Tensor, Tensor]:
        guess = torch.where((guess - seen) * (hidden - guess) > 0, guess, seen)  # only if it lies between them
        visible = sees(guess) | (guess == seen)
        return torch.where(visible, guess, seen), torch.where(visible, hidden, guess)

    if not len(own):
        return own, own
    return farthest(floor - 1, -1), farthest(ceiling, 1) + 1
