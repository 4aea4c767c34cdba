"""The two rehearsals: one that counts on `meta` tensors, and one that measures on a device."""

import gc
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from sp_train.errors import SequenceParallelError
from sp_train.planning.flops import model_flops
from sp_train.planning.job import Job
from sp_train.planning.meters import LiveTensors
from sp_train.planning.rehearsal.device import meta_accelerator
from sp_train.planning.rehearsal.meter import CallSize
from sp_train.planning.rehearsal.rank import Peers, prepare_step, weightless_model
from sp_train.planning.rehearsal.work import Work
from sp_train.planning.search import Option
from sp_train.planning.sharding import attention_names
from sp_train.settings import current_settings, set_current_settings


class CannotRehearseError(SequenceParallelError):
    """The model's step does not run on this device."""


@dataclass(frozen=True)
class Rehearsal:
    """Of one step on `meta` tensors. Sizes are in bytes."""

    activations: int  # at their peak
    host: int  # tensors that the step makes there, at their peak
    calls: Counter[CallSize]  # of the attention kernel, a vision tower's included
    inside_node: float  # received
    between_nodes: float
    kernel: str
    work: Work
    cudnn_plans: int


@dataclass(frozen=True)
class Measurement:
    """Of one step on a device, without communication and the optimizer."""

    peak: float  # bytes, with room held for ZeRO's states
    seconds: float
    tokens_per_second: float  # for each device
    flops_per_second: float  # without recomputation
    peak_flops_per_second: float  # of a large matrix product on this device


def count(job: Job, option: Option, tokens: int, documents: Sequence[int] = ()) -> Rehearsal:
    """With the lengths of `documents`, the tokens are those, packed into one row."""
    peers = Peers.of(job, option.layout)
    with attention_names():
        model = weightless_model(job, option, peers)
        try:
            with meta_accelerator(job.kernel, job.compiles) as meter:
                step = prepare_step(job, option, tokens, model, peers, torch.device("meta"), documents)
                before, setting_up = meter.restart(), meter.work
                step()
        except Exception as error:  # a model's own code and its kernels fail in any way
            reason = str(error).strip().partition("\n")[0]
            raise CannotRehearseError(f"{type(model).__name__} cannot run on meta tensors: {reason}") from error
    peak = meter.peak - before
    received = sum(group.inside_node for group in peers), sum(group.between_nodes for group in peers)
    work = meter.work - setting_up
    return Rehearsal(peak["meta"], peak["cpu"], meter.calls, *received, job.kernel, work, len(meter.cudnn_plans))


def measure(job: Job, option: Option, tokens: int, device: torch.device) -> Measurement:
    """It takes two steps, and times the second: kernels are chosen and checked in the first."""
    fastest, peers = _peak_flops(job.dtype, device), Peers.of(job, option.layout)
    with attention_names(), _compiling(job.compiles):
        model = weightless_model(job, option, peers)
        try:
            step = prepare_step(job, option, tokens, model, peers, device)
            weights = sum({weight.data_ptr(): weight.nbytes for weight in model.parameters()}.values())
            _states = torch.empty(max(int(option.memory.states) - weights, 0), dtype=torch.uint8, device=device)
            activations, seconds = _peak_and_seconds(step, device)
        except torch.OutOfMemoryError as error:
            reason = ". ".join(str(error).split(". ")[:3])
            raise CannotRehearseError(f"The rank does not fit this machine's device: {reason}.") from error
    media = tokens * job.media_share
    flops = model_flops(job.shape, [tokens], media, job.trains_layers, job.trains_tower) / option.layout.size
    own = tokens / option.layout.size
    return Measurement(option.memory.total_with(activations), seconds, own / seconds, flops / seconds, fastest)


@contextmanager
def _compiling(on: bool) -> Iterator[None]:
    """As `enable` would switch it."""
    before = current_settings()
    set_current_settings(replace(before, compile=on))
    try:
        yield
    finally:
        set_current_settings(before)


def _peak_and_seconds(step: Callable[[], None], device: torch.device) -> tuple[int, float]:
    if device.type == "cpu":  # its allocator keeps no figures, and the meter takes time
        with LiveTensors() as meter:
            step()
        return meter.peak["cpu"], _seconds(step, device)
    allocator = torch.get_device_module(device)
    gc.collect()  # or garbage could be freed meanwhile, and hide as much
    before = allocator.memory_allocated()
    step()
    allocator.reset_peak_memory_stats()
    seconds = _seconds(step, device)
    return allocator.max_memory_allocated() - before, seconds


def _peak_flops(dtype: torch.dtype, device: torch.device) -> float:
    """Measured, since no library reports a device's data sheet, and a power limit lowers it."""
    side = 512 if device.type == "cpu" else 8192
    matrix = torch.randn(side, side, dtype=dtype, device=device)
    return 2 * side**3 / min(_seconds(lambda: matrix @ matrix, device) for _ in range(10))


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    started = time.perf_counter()
    work()
    synchronize()
    return time.perf_counter() - started
