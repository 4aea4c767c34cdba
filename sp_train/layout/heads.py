"""Which rank computes which heads."""

from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise
from math import gcd

from sp_train.layout.placement import Layout


@dataclass(frozen=True)
class Heads:
    """A run of query heads, `q_start <= h < q_end`, and the KV heads that they read."""

    q_start: int
    q_end: int
    group: int  # query heads per KV head, in the whole model

    @property
    def q(self) -> range:
        return range(self.q_start, self.q_end)

    @property
    def kv(self) -> range:
        return range(self.q_start // self.group, -(-self.q_end // self.group)) if self.q else range(0)

    @cached_property
    def expansion(self) -> list[int] | None:
        """Kernels want equally many query heads per KV head. Where a cut spoils that: the KV heads to hand them."""
        shares = [min(self.q_end, (h + 1) * self.group) - max(self.q_start, h * self.group) for h in self.kv]
        if len(set(shares)) <= 1:
            return None
        return [head for head, share in enumerate(shares) for _ in range(share // gcd(*shares))]

    def split(self, parts: int) -> list["Heads"]:
        """Runs whose lengths differ by one at most. Some are empty if there are fewer heads than parts."""
        cuts = [self.q_start + len(self.q) * part // parts for part in range(parts + 1)]
        return [Heads(start, end, self.group) for start, end in pairwise(cuts)]


@cache
def split_heads(heads: int, kv_heads: int, ranks: int, chunks: int = 1) -> tuple[tuple[Heads, ...], ...]:
    """`[chunk][rank]`: each rank's heads, in chunks that travel one after the other. No chunk is empty on all ranks."""
    shares = Heads(0, heads, heads // kv_heads).split(ranks)
    chunks = min(chunks, max(len(share.q) for share in shares))
    return tuple(zip(*(share.split(chunks) for share in shares), strict=True))


def latent_is_smaller(latent: int, heads: int, head_width: int, layout: Layout) -> bool:
    """Whether a rank receives fewer numbers as a latent, once for each chunk, than as its heads' keys and values."""
    own_heads = -(-heads // layout.head_degree)
    return layout.size > 1 and latent * min(layout.head_chunks, own_heads) < own_heads * head_width
