"""Tries every group size, layout and way to save memory, and ranks those that fit."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import mean

from sp_train.layout.cost import MOST_CHUNKS, TIE
from sp_train.layout.placement import Layout
from sp_train.memory.policy import KEYS_PER_WIDTH, memory_is_short
from sp_train.planning.job import Job, LayerMemoryPolicy, ZeroOptions
from sp_train.planning.memory import Memory, memory
from sp_train.planning.speed import Speed, chosen_layout, speed
from sp_train.settings import Settings

USABLE = 0.9  # of a device's memory; the rest is for its runtime, the collectives' buffers and fragmentation
STEP = 1024  # the longest context is a multiple of this
MOST_STEPS = 2**22


@dataclass(frozen=True)
class Budget:
    device: float  # bytes
    host: float | None  # for each node
    sizes: Sequence[int]  # rising
    engines: Sequence[ZeroOptions]  # those that cost the least time first
    offloads_every_layer: bool = False  # or else as few as need be, where activations are offloaded
    keeps_activations: bool = True  # whether memory that is left over is spent on layers that are not recomputed

    def fits_device(self, needed: Memory) -> bool:
        return needed.total <= USABLE * self.device

    def admits(self, job: Job, needed: Memory) -> bool:
        return self.fits_device(needed) and (self.host is None or needed.host * job.ranks_per_node <= self.host)


@dataclass(frozen=True)
class Option:
    layout: Layout
    engine: ZeroOptions
    policy: LayerMemoryPolicy
    memory: Memory
    speed: Speed
    repeats_attention: bool  # in the recomputation of some layers

    @classmethod
    def of(cls, job: Job, layout: Layout, engine: ZeroOptions, policy: LayerMemoryPolicy, tokens: int) -> "Option":
        needed = memory(job, layout, engine, policy, tokens)
        predicted = speed(job, layout, engine, policy, needed, tokens)
        repeats_attention = policy.keep_attention < len(job.shape.layers)
        return cls(layout, engine, policy, needed, predicted, repeats_attention)

    @property
    def needs_offload(self) -> bool:
        """Whether it offloads or repeats attention. Other options come first, whatever their predicted speed."""
        return self.engine.offloads or self.repeats_attention


def options(job: Job, budget: Budget, tokens: int) -> list[Option]:
    """Each layout that fits, with the least offload that it needs and its fastest policy. The best comes first."""
    found = []
    for variants in (variants for size in budget.sizes for variants in _layouts(job, size)):
        tried: list[Option] = []
        for engine in budget.engines:
            policies = {layout: _fastest_policy(job, budget, layout, engine, tokens) for layout in variants}
            tried += [Option.of(job, layout, engine, policy, tokens) for layout, policy in policies.items() if policy]
            if not all(option.repeats_attention for option in tried):
                break
        found += sorted(tried, key=_preference)[:1]
    found.sort(key=_preference)
    tied = [
        option
        for option in found
        if option.needs_offload == found[0].needs_offload
        and TIE * option.speed.tokens_per_second >= found[0].speed.tokens_per_second
    ]
    # Real links are shared, and slower than their data sheets. So fewer bytes settle a tie.
    return sorted(tied, key=lambda option: option.speed.attention_bytes + option.speed.zero_bytes) + found[len(tied) :]


def as_configured(
    job: Job, settings: Settings, strategy: str, engine: ZeroOptions, tokens: int, device: float, packed: bool
) -> Option:
    """What a run would do under these settings, on devices of so many bytes. It may not fit."""
    shape, size = job.shape, settings.group_size(job.devices, "with --size")
    layers, tiled = len(shape.layers), settings.tiled_layers
    if tiled is None:  # a `packed` row may hold only short documents, which get no tiles
        keys = mean(min(kind.window or tokens, tokens / 2) for kind in shape.attentions.elements())
        short = job.cpu or memory_is_short(tokens / size * shape.hidden * job.element_size, layers, device)
        tiled = shape.adapter.tiled_layers and keys >= KEYS_PER_WIDTH * shape.hidden and short and not packed
    counts = settings.keep_attention, settings.offload_activations, settings.keep_activations
    policy = LayerMemoryPolicy(tiled, *(layers if count is True else min(int(count), layers) for count in counts))
    engine = replace(engine, offload_activations=bool(policy.offload_activations))
    return Option.of(job, chosen_layout(job, settings, strategy, size, tokens, tiled), engine, policy, tokens)


def least_memory(job: Job, budget: Budget, tokens: int, keep_attention: int = 0) -> tuple[Layout, ZeroOptions, Memory]:
    """The choice that needs the least of a device, whether it fits or not."""

    def needs(layout: Layout, engine: ZeroOptions) -> Memory:
        policy = LayerMemoryPolicy(
            not layout.overlap, keep_attention, len(job.shape.layers) * engine.offload_activations
        )
        return memory(job, layout, engine, policy, tokens)

    choices = ((layout, engine, needs(layout, engine)) for layout, engine in _smallest_choices(job, budget))
    return min(choices, key=lambda choice: choice[2].total)


def longest(job: Job, budget: Budget) -> int:
    """The most tokens that fit, or 0."""
    choices = list(_smallest_choices(job, budget))
    return _most_tokens(lambda tokens: any(_least_offload(job, budget, *choice, 0, tokens) for choice in choices))


def micro_batch_tokens(job: Job, budget: Budget, option: Option, tokens: int) -> int:
    """The most tokens that a group can take at once under an option that fits `tokens`."""
    chosen = option.layout, option.engine, option.policy
    return max(_most_tokens(lambda more: budget.admits(job, memory(job, *chosen, more))), tokens)


def with_spare_memory(job: Job, budget: Budget, option: Option, tokens: int) -> Option:
    """The same option, in which as many layers keep their activations as fit."""
    policy = _keeping_activations(job, budget, option.layout, option.engine, option.policy, tokens)
    return Option.of(job, option.layout, option.engine, policy, tokens)


def _preference(option: Option) -> tuple[bool, float]:
    return option.needs_offload, -option.speed.tokens_per_second


def _highest(limit: int, fits: Callable[[int], object]) -> int:
    """The highest number up to `limit` that fits, or 0. All below it must fit too."""
    return bisect_left(range(1, limit + 1), True, key=lambda number: not fits(number))


def _most_tokens(fit: Callable[[int], bool]) -> int:
    return STEP * _highest(MOST_STEPS, lambda steps: fit(steps * STEP))


def _fastest_policy(
    job: Job, budget: Budget, layout: Layout, engine: ZeroOptions, tokens: int
) -> LayerMemoryPolicy | None:
    """Memory goes first to attention's outputs, then to layers that are not offloaded, and last to kept activations."""
    layers = len(job.shape.layers)

    def with_outputs(outputs: int) -> LayerMemoryPolicy | None:
        return _least_offload(job, budget, layout, engine, outputs, tokens)

    if (policy := with_outputs(layers)) is None:
        return with_outputs(0) and with_outputs(_highest(layers, with_outputs))
    if policy.offload_activations or not budget.keeps_activations:
        return policy
    return _keeping_activations(job, budget, layout, engine, policy, tokens)


def _keeping_activations(
    job: Job, budget: Budget, layout: Layout, engine: ZeroOptions, policy: LayerMemoryPolicy, tokens: int
) -> LayerMemoryPolicy:
    def fits(kept: int) -> bool:
        return budget.admits(job, memory(job, layout, engine, replace(policy, keep_activations=kept), tokens))

    return replace(policy, keep_activations=_highest(len(job.shape.layers), fits))


def _least_offload(
    job: Job, budget: Budget, layout: Layout, engine: ZeroOptions, outputs: int, tokens: int
) -> LayerMemoryPolicy | None:
    """The policy that fits while so many layers keep attention's `outputs`, if there is one."""
    most = len(job.shape.layers) * engine.offload_activations

    def needs(on_device: int) -> Memory:
        return memory(job, layout, engine, LayerMemoryPolicy(not layout.overlap, outputs, most - on_device), tokens)

    if not budget.fits_device(needs(0)):
        return None
    on_device = 0 if budget.offloads_every_layer else _highest(most - 1, lambda more: budget.fits_device(needs(more)))
    return (
        LayerMemoryPolicy(not layout.overlap, outputs, most - on_device)
        if budget.admits(job, needs(on_device))
        else None
    )


def _smallest_choices(job: Job, budget: Budget) -> Iterator[tuple[Layout, ZeroOptions]]:
    """Those among which the one with the least memory must be: the largest group, and the finest chunks of heads."""
    for variants in _layouts(job, budget.sizes[-1]):
        for engine in budget.engines:
            yield variants[-1], engine


def _layouts(job: Job, size: int) -> Iterator[list[Layout]]:
    """The variants of each grid of this size in which every rank has a head. The last needs least.

    Tiled layers send one chunk of heads at a time, so a layout without `overlap` stands for `tiled_layers`.
    """
    shape = job.shape
    if shape.is_indexed:
        yield [Layout(1, size), Layout(1, size, overlap=False)] if shape.adapter.tiled_layers else [Layout(1, size)]
        return
    for degree in (degree for degree in range(min(size, shape.heads), 0, -1) if size % degree == 0):
        whole = min(max(shape.kv_heads // degree, 1), MOST_CHUNKS)  # finer chunks send a KV head twice
        finest = min(max(shape.heads // degree, 1), MOST_CHUNKS)
        chunks = [(count, True) for count in range(1, whole + 1) if whole % count == 0]
        if shape.adapter.tiled_layers:
            chunks += [(count, False) for count in sorted({whole, finest})]
        yield [Layout(degree, size // degree, "allgather", *chunking) for chunking in chunks]
        if size // degree > 2:  # a ring of two is an all-gather
            yield [Layout(degree, size // degree, "ring", *chunking) for chunking in chunks]
