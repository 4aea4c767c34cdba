"""Tries every group size, layout and way to save memory, and ranks those that fit."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from sp_train.layout.cost import MOST_CHUNKS, TIE
from sp_train.layout.placement import Layout
from sp_train.planning.job import Job, Mix, Savings
from sp_train.planning.memory import Memory, memory
from sp_train.planning.speed import Speed, speed

USABLE = 0.9  # of a device's memory; the rest is for its runtime, the collectives' buffers and fragmentation
STEP = 1024  # the longest context is a multiple of this
MOST_STEPS = 2**22


@dataclass(frozen=True)
class Budget:
    device: float  # bytes
    host: float | None  # for each node
    sizes: Sequence[int]  # rising
    savings: Sequence[Savings]  # the mildest first
    offloads_every_layer: bool = False  # or else as few as need be, where the savings offload activations

    def fits_device(self, needed: Memory) -> bool:
        return needed.total <= USABLE * self.device

    def admits(self, job: Job, needed: Memory) -> bool:
        return self.fits_device(needed) and (self.host is None or needed.host * job.node_ranks <= self.host)


@dataclass(frozen=True)
class Option:
    layout: Layout
    savings: Savings
    mix: Mix
    memory: Memory
    speed: Speed
    repeats_attention: bool  # in the recomputation of some layers

    @classmethod
    def of(cls, job: Job, layout: Layout, savings: Savings, mix: Mix, tokens: int) -> "Option":
        needed = memory(job, layout, savings, mix, tokens)
        pace = speed(job, layout, savings, mix, needed, tokens)
        return cls(layout, savings, mix, needed, pace, mix.keep_attention < len(job.shape.layers))

    @property
    def strained(self) -> bool:
        return self.savings.offloads or self.repeats_attention


def options(job: Job, budget: Budget, tokens: int) -> list[Option]:
    """Each layout that fits, with the mildest savings that it needs and its fastest mix. The best comes first."""
    found = []
    for variants in (variants for size in budget.sizes for variants in _layouts(job, size)):
        tried: list[Option] = []
        for savings in budget.savings:
            mixes = {layout: _fastest_mix(job, budget, layout, savings, tokens) for layout in variants}
            tried += [Option.of(job, layout, savings, mix, tokens) for layout, mix in mixes.items() if mix]
            if not all(option.repeats_attention for option in tried):
                break
        found += sorted(tried, key=_slowness)[:1]
    found.sort(key=_slowness)
    tied = [
        option
        for option in found
        if option.strained == found[0].strained
        and TIE * option.speed.tokens_per_second >= found[0].speed.tokens_per_second
    ]
    # Real links are shared, and slower than their data sheets. So fewer bytes settle a tie.
    return sorted(tied, key=lambda option: option.speed.attention_bytes + option.speed.zero_bytes) + found[len(tied) :]


def leanest(job: Job, budget: Budget, tokens: int, keep_attention: int = 0) -> tuple[Layout, Savings, Memory]:
    """The choice that needs the least of a device, whether it fits or not."""

    def needs(layout: Layout, savings: Savings) -> Memory:
        mix = Mix(not layout.overlap, keep_attention, len(job.shape.layers) * savings.offload_activations)
        return memory(job, layout, savings, mix, tokens)

    choices = ((layout, savings, needs(layout, savings)) for layout, savings in _lean_choices(job, budget))
    return min(choices, key=lambda choice: choice[2].total)


def longest(job: Job, budget: Budget) -> int:
    """The most tokens that fit, or 0."""
    choices = list(_lean_choices(job, budget))
    return _most_tokens(lambda tokens: any(_least_offload(job, budget, *choice, 0, tokens) for choice in choices))


def micro_batch_tokens(job: Job, budget: Budget, option: Option, tokens: int) -> int:
    """The most tokens that a group can take at once under an option that fits `tokens`."""
    chosen = option.layout, option.savings, option.mix
    return max(_most_tokens(lambda more: budget.admits(job, memory(job, *chosen, more))), tokens)


def _slowness(option: Option) -> tuple[bool, float]:
    return option.strained, -option.speed.tokens_per_second


def _most(limit: int, fits: Callable[[int], object]) -> int:
    """The highest number up to `limit` that fits, or 0. All below it must fit too."""
    return bisect_left(range(1, limit + 1), True, key=lambda number: not fits(number))


def _most_tokens(fit: Callable[[int], bool]) -> int:
    return STEP * _most(MOST_STEPS, lambda steps: fit(steps * STEP))


def _fastest_mix(job: Job, budget: Budget, layout: Layout, savings: Savings, tokens: int) -> Mix | None:
    """Memory goes first to attention's outputs, then to sparing offload, and last to sparing recomputation."""
    layers = len(job.shape.layers)

    def keeping(outputs: int) -> Mix | None:
        return _least_offload(job, budget, layout, savings, outputs, tokens)

    if (mix := keeping(layers)) is None:
        return keeping(0) and keeping(_most(layers, keeping))
    if mix.offload_activations:
        return mix

    def fits(kept: int) -> bool:
        return budget.admits(job, memory(job, layout, savings, replace(mix, keep_activations=kept), tokens))

    return replace(mix, keep_activations=_most(layers, fits))


def _least_offload(job: Job, budget: Budget, layout: Layout, savings: Savings, outputs: int, tokens: int) -> Mix | None:
    """The mix that fits while so many layers keep attention's `outputs`, if there is one."""
    most = len(job.shape.layers) * savings.offload_activations

    def needs(spared: int) -> Memory:
        return memory(job, layout, savings, Mix(not layout.overlap, outputs, most - spared), tokens)

    if not budget.fits_device(needs(0)):
        return None
    spared = 0 if budget.offloads_every_layer else _most(most - 1, lambda more: budget.fits_device(needs(more)))
    return Mix(not layout.overlap, outputs, most - spared) if budget.admits(job, needs(spared)) else None


def _lean_choices(job: Job, budget: Budget) -> Iterator[tuple[Layout, Savings]]:
    """Those among which the leanest must be: the largest group, and the finest chunks of heads."""
    for variants in _layouts(job, budget.sizes[-1]):
        for savings in budget.savings:
            yield variants[-1], savings


def _layouts(job: Job, size: int) -> Iterator[list[Layout]]:
    """The variants of each grid of this size in which every rank has a head. The leanest comes last.

    Tiled layers send one chunk of heads at a time, so a layout without `overlap` stands for `tiled_layers`.
    """
    shape = job.shape
    for degree in (degree for degree in range(min(size, shape.heads), 0, -1) if size % degree == 0):
        whole = min(max(shape.kv_heads // degree, 1), MOST_CHUNKS)  # finer chunks send a KV head twice
        finest = min(max(shape.heads // degree, 1), MOST_CHUNKS)
        chunks = [(count, True) for count in range(1, whole + 1) if whole % count == 0]
        if shape.adapter.tiled_layers and job.ep_size == 1:
            chunks += [(count, False) for count in sorted({whole, finest})]
        yield [Layout(degree, size // degree, "allgather", *chunking) for chunking in chunks]
        if size // degree > 2:  # a ring of two is an all-gather
            yield [Layout(degree, size // degree, "ring", *chunking) for chunking in chunks]
