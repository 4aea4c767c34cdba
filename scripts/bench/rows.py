"""The rows of the benchmark. Each runs on every rank, and yields its figures."""

from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from operator import truediv
from statistics import median

import torch
import torch.distributed as dist
from transformers import AutoConfig, masking_utils

from sp_train.batch.partition import expected_masks, work_of
from sp_train.batch.unpadded import unpad
from sp_train.comm.groups import Group
from sp_train.kernels import torch_cpu
from sp_train.layout.cost import rank_layouts
from sp_train.layout.placement import place
from sp_train.layout.plan import make_plan
from sp_train.models.context import active_context
from sp_train.models.masks import read_ranges
from sp_train.models.placing import workload_of
from sp_train.planning.activations import activations
from sp_train.planning.job import Job
from sp_train.planning.shape import shape_of

from . import meters, workloads
from .contenders import DEEPSPEED, OURS, STOCK, TILED, UNKEPT, Contender, absence, ours, peer, peers
from .memory import held_bytes, peak_bytes
from .workloads import Scale, build, llama, qwen3_vl, text, video

# Of a loss and of a gradient, relative. In bf16 each contender rounds in its own way.
TOLERANCES = {torch.float32: (1e-5, 1e-4), torch.bfloat16: (2e-3, 5e-2)}
PLANNED_RANKS = 32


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
    unit: str  # of the measurements: "s" or "bytes"
    measured: dict[str, float]
    details: dict = field(default_factory=dict)


def document(setup):
    batch = text([setup.tokens], setup.scale.vocabulary)
    yield _race("document", "One document", setup, llama(setup.scale), batch, traffic=setup.ranks > 1)


def padded(setup):
    lengths = [setup.tokens // part for part in (2, 4, 8, 8)]
    label = "Padded rows of {:,}, {:,}, {:,} and {:,}".format(*lengths)
    yield _race("padded", label, setup, llama(setup.scale), text(lengths, setup.scale.vocabulary))


def tail(setup):
    vocabulary = setup.scale.large_vocabulary
    label = f"Labels on the last sixteenth, vocabulary {vocabulary:,}"
    batch = text([setup.tokens], vocabulary, 1 / 16)
    figure = _race("tail", label, setup, llama(setup.scale, vocab_size=vocabulary), batch)
    times = figure.details["times"]
    for key, name, rivals in (
        ("tail", label, [name for name in times if name != TILED]),
        ("tail-tiled", f"The same, against {TILED}", [name for name in times if name in (OURS, TILED)]),
    ):
        yield _compared(key, name, {rival: times[rival] for rival in rivals}, figure.details)


def memory(setup):
    vocabulary, default = setup.scale.large_vocabulary, DEEPSPEED if setup.ranks > 1 else STOCK
    workload = setup, llama(setup.scale, vocab_size=vocabulary), text([setup.tokens], vocabulary)
    contenders = {UNKEPT: ours(*workload, keep_attention=False)} | _contenders(*workload)
    peaks, results = {}, {}
    for name, contender in contenders.items():
        peaks[name] = _peak(setup, partial(_record, results, name, contender))
    for key, label, own, rival in (
        ("memory", f"Peak memory above the model, vocabulary {vocabulary:,}, against {default}", OURS, default),
        ("memory-tiled", f"The same, against {TILED}", OURS, TILED),
        ("memory-unkept", "The same, with keep_attention off", UNKEPT, TILED),
    ):
        ratio = peaks[rival] / peaks[own] if rival in peaks else None
        shown = {name: peaks[name] for name in peaks if (name != UNKEPT if key == "memory" else name in (own, rival))}
        yield Figure(key, label, ratio, "bytes", shown, _agreement(setup, results))


def prediction(setup):
    vocabulary = setup.scale.large_vocabulary
    config = llama(setup.scale, vocab_size=vocabulary)
    contender, layouts = ours(setup, config, text([setup.tokens], vocabulary)), []
    contender.model.model.norm.register_forward_hook(lambda *_: layouts.append(active_context().partition.layout))
    for parameter in contender.model.parameters():  # the planner counts gradients apart
        parameter.grad = torch.zeros_like(parameter)
    measured = _peak(setup, contender.step)
    job = Job(shape_of(config), setup.ranks, cpu=setup.device.type == "cpu", element_size=setup.dtype.itemsize)
    peaks = {"predicted": activations(job, layouts[0], setup.tokens).peak, "measured": measured}
    yield Figure(
        "prediction", "Error of the planner's activation memory", abs(peaks["predicted"] / measured - 1), "bytes", peaks
    )


def flat(setup):
    """Half of the ranks with half of the tokens, and then all."""
    scale, sizes = setup.scale, (setup.ranks // 2, setup.ranks)
    for key, name, config in (("flat", "Llama", llama(scale)), ("flat-video", "Qwen3-VL with video", qwen3_vl(scale))):
        peaks = {}
        for size in sizes:
            tokens = scale.tokens * size
            batch = video(config, tokens, scale.frame) if key == "flat-video" else text([tokens], scale.vocabulary)
            contender = ours(setup, config, batch, size)
            peaks[f"{tokens:,} tokens on {size}"] = _peak(setup, contender.step)
        half, whole = peaks.values()
        label = f"Peak memory of a rank, {' against '.join(reversed(peaks))}: {name}"
        yield Figure(key, label, whole / half, "bytes", peaks)


def scaling(setup):
    config, batch = llama(setup.scale), text([setup.tokens], setup.scale.vocabulary)
    many, one = ours(setup, config, batch), ours(setup, config, batch, size=1)
    results = {}
    _record(results, OURS, many)
    _record(results, "one rank", one)
    steps = {OURS: partial(_step, many), "one rank": _alone(partial(_step, one))}
    yield _timed("scaling", f"{setup.ranks} ranks against 1", setup, steps, _agreement(setup, results))


def tower(setup):
    """From the pixels to the language model's inputs, and backward."""
    config = qwen3_vl(setup.scale)
    batch = video(config, setup.tokens, setup.scale.frame)
    divided, plain = ours(setup, config, batch), build(config, "sdpa", setup.device, setup.dtype)
    repeated = Contender(plain, lambda: plain(**{key: value.to(setup.device) for key, value in batch.items()}))

    def front_end(contender, weight):
        def forward():
            inputs = _until(contender.model.model.language_model, contender.forward)
            features = inputs["inputs_embeds"], *inputs["deepstack_visual_embeds"]
            return sum(x.float().square().sum() for x in features) * weight / setup.tokens

        return Contender(contender.model, forward)

    contenders, results = {OURS: front_end(divided, setup.ranks), "repeated": front_end(repeated, 1)}, {}
    for name, contender in contenders.items():
        _record(results, name, contender, "model.visual.blocks.0.attn.qkv.weight")
    steps = {name: partial(_step, contender) for name, contender in contenders.items()}
    label = "Video sample, trainable tower, against the tower repeated on each rank"
    figure = _timed("tower", label, setup, steps, _agreement(setup, results))
    shares = [1 / ratio for ratio in figure.details["ratios"]]
    yield replace(figure, value=median(shares), details=figure.details | {"ratios": shares})


def generation(setup):
    config, prompt = llama(setup.scale), text([setup.tokens], setup.scale.vocabulary)
    prompt = {key: prompt[key].to(setup.device) for key in ("input_ids", "attention_mask")}
    models = {OURS: ours(setup, config, prompt).model, STOCK: build(config, "sdpa", setup.device, setup.dtype)}
    if setup.ranks > 1:
        models["one rank"] = ours(setup, config, prompt, size=1).model
    options = {"max_new_tokens": 1, "do_sample": False, "return_dict_in_generate": True, "use_cache": True}
    runs = {name: partial(model.eval().generate, **prompt, **options) for name, model in models.items()}

    logits = {name: _first_logits(run) for name, run in runs.items()}
    error = max(float((other - logits[OURS]).norm() / other.norm()) for other in logits.values())
    details = {"agree": error <= TOLERANCES[setup.dtype][1], "logit error": error}
    label = f"Time to the first token after {setup.tokens:,} tokens of prompt, against one rank"
    yield _timed(
        "first-token", label, setup, {n: run if n == OURS else _alone(run) for n, run in runs.items()}, details
    )

    caches = {name: meters.busiest(held_bytes(runs[name], setup.device)) for name in (OURS, STOCK)}
    yield Figure("cache", "Cache of a rank, against one rank", caches[OURS] / caches[STOCK], "bytes", caches)


def _first_logits(generate):
    return meters.mean(generate(output_logits=True).logits[0])


def planning(setup):
    """A model's call, up to its first layer. The model is narrow, so that embedding the tokens is no part of it."""
    tokens, window = setup.scale.planned, setup.scale.planned // 256
    narrow = workloads.dimensions(setup.scale, hidden_size=setup.scale.heads, intermediate_size=8, head_dim=2)
    batch = text([tokens], setup.scale.vocabulary)
    cases = {
        "one document": (None, batch),
        "packed": (None, batch | {"position_ids": workloads.long_tailed_positions(tokens)}),
        "sliding window": (window, batch),
    }
    calls = {}
    for name, (size, inputs) in cases.items():
        contender = ours(setup, AutoConfig.for_model("mistral", **narrow, sliding_window=size), inputs)
        calls[name] = partial(_until, contender.model.model.layers[0], contender.forward)
    calls[f"packed, on one of {PLANNED_RANKS} ranks"] = partial(_plan_for_a_cluster, setup, cases["packed"][1])
    calls["one document"]()  # to warm up
    times = meters.interleaved(calls, setup.rounds, setup.clock)
    label, usual = f"Planning {tokens:,} tokens, at worst", _medians(times)
    yield Figure("planning", label, max(usual.values()), "s", usual, {"times": times})


def _plan_for_a_cluster(setup, batch):
    """A rank plans without the others, so they need not exist."""
    group = Group(nodes=tuple(rank // 8 for rank in range(PLANNED_RANKS)))
    unpadded, config = unpad(batch), llama(setup.scale)
    masks = expected_masks(unpadded, config)
    layout = rank_layouts(workload_of(config, masks, setup.dtype, setup.device, group, False), "auto")[0].layout
    placement = place(work_of(masks), layout)
    ranges = read_ranges(masking_utils.causal_mask_function, unpadded, setup.device)
    make_plan(ranges, placement, placement, layout, group.rank)


def _contenders(setup, config, batch):
    present = {name: peer(name, setup, config, batch) for name in peers(setup.ranks) if not absence(name)}
    return {OURS: ours(setup, config, batch), **present}


def _race(key, label, setup, config, batch, traffic=False):
    contenders, results, counted = _contenders(setup, config, batch), {}, {}
    for name, contender in contenders.items():  # this also warms each up
        meter = meters.Traffic(contender.model.model)
        _record(results, name, contender, meter=meter if traffic else None)
        totals = {"collectives": meter.collectives, "bytes": meters.busiest(meter.received)}
        counted[name] = {what: total / config.num_hidden_layers for what, total in totals.items()}
    steps = {name: partial(_step, contender) for name, contender in contenders.items()}
    return _timed(key, label, setup, steps, _agreement(setup, results) | ({"per layer": counted} if traffic else {}))


def _timed(key, label, setup, functions, details):
    times = meters.interleaved(functions, setup.rounds, setup.clock)
    if setup.profile:
        details = details | {"profile": {name: meters.profile(function) for name, function in functions.items()}}
    return _compared(key, label, times, details)


def _compared(key, label, times, details):
    """The time of the fastest other contender over ours. Each round gives a ratio, so the machine's drift cancels."""
    others = (list(map(truediv, seconds, times[OURS])) for name, seconds in times.items() if name != OURS)
    ratios = min(others, key=median, default=[])
    details = details | {"times": times, "ratios": ratios}
    return Figure(key, label, median(ratios) if ratios else None, "s", _medians(times), details)


def _medians(times):
    return {name: median(seconds) for name, seconds in times.items()}


def _step(contender):
    contender.step()
    contender.reset()


def _alone(function):
    """The other ranks stay idle, so that this one has the machine to itself."""
    return function if dist.get_rank() == 0 else lambda: None


def _peak(setup, function):
    torch_cpu._additive_mask.cache_clear()  # or only the first run would pay for the kernel's masks
    return meters.busiest(peak_bytes(function, setup.device))


def _record(results, name, contender, weight="model.layers.0.self_attn.k_proj.weight", meter=None):
    """Runs a step, and notes its loss and a gradient that has come through every layer."""
    with meter or nullcontext():
        loss = contender.step()
    gradient = contender.model.get_parameter(weight).grad
    contender.reset()
    results[name] = float(meters.mean(loss)), meters.mean(gradient).cpu()


def _agreement(setup, results):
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


def _until(module, forward):
    """Runs `forward` until it calls `module`, and returns the keywords of that call."""
    keywords = {}

    def stop(_, args, kwargs):
        keywords.update(kwargs)
        raise _Reached

    with module.register_forward_pre_hook(stop, with_kwargs=True), suppress(_Reached):
        forward()
    return keywords


ROWS = {
    row.__name__: row
    for row in (document, padded, tail, memory, prediction, scaling, tower, generation, planning, flat)
}
NEED_SEVERAL_RANKS = ("scaling", "tower", "flat")
