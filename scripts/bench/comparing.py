"""What the rows have in common: their set-up, their figures, and how contenders are timed and compared."""

from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from operator import truediv
from statistics import median

import torch
import torch.distributed as dist

from sp_train.kernels import torch_cpu

from . import meters
from .contenders import OURS, absence, ours, peer, peers
from .memory import peak_bytes
from .workloads import Scale

# Of a loss and of a gradient, relative. In bf16 each contender rounds in its own way.
TOLERANCES = {torch.float32: (1e-5, 1e-4), torch.bfloat16: (2e-3, 5e-2)}


@dataclass(frozen=True)
class Setup:
    scale: Scale
    ranks: int
    device: torch.device
    dtype: torch.dtype
    attention: str
    rounds: int
    clock: str
    profile: bool

    @property
    def tokens(self):
        return self.scale.tokens * self.ranks


@dataclass
class Figure:
    key: str
    label: str
    value: float | None  # None if there was nothing to compare with
    unit: str  # of the measurements: "s", "bytes", or the name of what is counted
    measured: dict[str, float]
    details: dict = field(default_factory=dict)
    form: str = "{:.3g}x"  # how the value reads


def with_peers(setup, config, batch):
    present = {name: peer(name, setup, config, batch) for name in peers(setup.ranks) if not absence(name)}
    return {OURS: ours(setup, config, batch), **present}


def race(key, label, setup, config, batch, traffic=False):
    contenders, results, counted = with_peers(setup, config, batch), {}, {}
    for name, contender in contenders.items():  # this also warms each up
        meter = meters.Traffic(contender.model.model)
        record(results, name, contender, meter=meter if traffic else None)
        totals = {"collectives": meter.collectives, "bytes": meters.busiest(meter.received)}
        counted[name] = {what: total / config.num_hidden_layers for what, total in totals.items()}
    steps = {name: partial(step, contender) for name, contender in contenders.items()}
    return timed(key, label, setup, steps, agreement(setup, results) | ({"per layer": counted} if traffic else {}))


def timed(key, label, setup, functions, details):
    times = meters.interleaved(functions, setup.rounds, setup.clock)
    if setup.profile:
        details = details | {"profile": {name: meters.profile(function) for name, function in functions.items()}}
    return compared(key, label, times, details)


def compared(key, label, times, details):
    """The time of the fastest other contender over ours. Each round gives a ratio, so the machine's drift cancels."""
    others = (list(map(truediv, seconds, times[OURS])) for name, seconds in times.items() if name != OURS)
    ratios = min(others, key=median, default=[])
    details = details | {"times": times, "ratios": ratios}
    return Figure(key, label, median(ratios) if ratios else None, "s", medians(times), details, "{:.3g}x faster")


def medians(times):
    return {name: median(seconds) for name, seconds in times.items()}


def step(contender):
    contender.step()
    contender.reset()


def alone(function):
    """The other ranks stay idle, so that this one has the machine to itself."""
    return function if dist.get_rank() == 0 else lambda: None


def peak(setup, function):
    torch_cpu._additive_mask.cache_clear()  # or only the first run would pay for the kernel's masks
    return meters.busiest(peak_bytes(function, setup.device))


def record(results, name, contender, weight="model.layers.0.self_attn.k_proj.weight", meter=None):
    """Runs a step, and notes its loss and a gradient that has come through every layer."""
    with meter or nullcontext():
        loss = contender.step()
    gradient = contender.model.get_parameter(weight).grad
    contender.reset()
    results[name] = float(meters.mean(loss)), meters.mean(gradient).cpu()


def agreement(setup, results):
    loss, gradient = results[OURS]
    loss_error = max(abs(other / loss - 1) for other, _ in results.values())
    gradient_error = max(float((other - gradient).norm() / gradient.norm()) for _, other in results.values())
    most_loss, most_gradient = TOLERANCES[setup.dtype]
    return {
        "agree": loss_error <= most_loss and gradient_error <= most_gradient and bool(gradient.isfinite().all()),
        "losses": {name: loss for name, (loss, _) in results.items()},
        "loss error": loss_error,
        "gradient error": gradient_error,
    }


class _Reached(Exception):
    pass


def until(module, forward):
    """Runs `forward` until it calls `module`, and returns the keywords of that call."""
    keywords = {}

    def stop(_, args, kwargs):
        keywords.update(kwargs)
        raise _Reached

    with module.register_forward_pre_hook(stop, with_kwargs=True), suppress(_Reached):
        forward()
    return keywords
