"""The benchmark's rows on text, a divided tower and generation. Each runs on every rank, and yields its figures."""

from dataclasses import replace
from functools import partial
from statistics import median

import torch
from transformers import AutoConfig, masking_utils

from sp_train.batch.partition import expected_masks, work_of
from sp_train.batch.unpadded import unpad
from sp_train.comm.groups import Group
from sp_train.layout.cost import rank_layouts
from sp_train.layout.placement import place
from sp_train.layout.plan import make_plan
from sp_train.models.context import active_context
from sp_train.models.hooks.masks import read_ranges
from sp_train.models.step.placing import workload_of
from sp_train.planning.activations import activations
from sp_train.planning.job import Job
from sp_train.planning.shape import shape_of

from . import meters, workloads
from .comparing import (
    TOLERANCES,
    Figure,
    agreement,
    alone,
    compared,
    medians,
    peak,
    race,
    record,
    step,
    timed,
    until,
    with_peers,
)
from .contenders import DEEPSPEED, OURS, STOCK, TILED, UNKEPT, Contender, ours
from .memory import held_bytes
from .workloads import build, llama, qwen3_vl, text, video

PLANNED_RANKS = 32


def document(setup):
    batch = text([setup.tokens], setup.scale.vocabulary)
    yield race("document", "One document", setup, llama(setup.scale), batch, traffic=setup.ranks > 1)


def padded(setup):
    lengths = [setup.tokens // part for part in (2, 4, 8, 8)]
    label = "Padded rows of {:,}, {:,}, {:,} and {:,}".format(*lengths)
    yield race("padded", label, setup, llama(setup.scale), text(lengths, setup.scale.vocabulary))


def tail(setup):
    vocabulary = setup.scale.large_vocabulary
    label = f"Labels on the last sixteenth, vocabulary {vocabulary:,}"
    batch = text([setup.tokens], vocabulary, 1 / 16)
    figure = race("tail", label, setup, llama(setup.scale, vocab_size=vocabulary), batch)
    times = figure.details["times"]
    for key, name, rivals in (
        ("tail", label, [name for name in times if name != TILED]),
        ("tail-tiled", f"The same, against {TILED}", [name for name in times if name in (OURS, TILED)]),
    ):
        yield compared(key, name, {rival: times[rival] for rival in rivals}, figure.details)


def memory(setup):
    vocabulary, default = setup.scale.large_vocabulary, DEEPSPEED if setup.ranks > 1 else STOCK
    workload = setup, llama(setup.scale, vocab_size=vocabulary), text([setup.tokens], vocabulary)
    contenders = {UNKEPT: ours(*workload, keep_attention=False)} | with_peers(*workload)
    peaks, results = {}, {}
    for name, contender in contenders.items():
        peaks[name] = peak(setup, partial(record, results, name, contender))
    for key, label, own, rival in (
        ("memory", f"Peak memory above the model, vocabulary {vocabulary:,}, against {default}", OURS, default),
        ("memory-tiled", f"The same, against {TILED}", OURS, TILED),
        ("memory-unkept", "The same, with keep_attention off", UNKEPT, TILED),
    ):
        ratio = peaks[rival] / peaks[own] if rival in peaks else None
        shown = {name: peaks[name] for name in peaks if (name != UNKEPT if key == "memory" else name in (own, rival))}
        yield Figure(key, label, ratio, "bytes", shown, agreement(setup, results), "{:.3g}x less")


def prediction(setup):
    vocabulary = setup.scale.large_vocabulary
    config = llama(setup.scale, vocab_size=vocabulary)
    contender, layouts = ours(setup, config, text([setup.tokens], vocabulary)), []
    contender.model.model.norm.register_forward_hook(lambda *_: layouts.append(active_context().partition.layout))
    for parameter in contender.model.parameters():  # the planner counts gradients apart
        parameter.grad = torch.zeros_like(parameter)
    measured = peak(setup, contender.step)
    job = Job(shape_of(config), setup.ranks, cpu=setup.device.type == "cpu", element_size=setup.dtype.itemsize)
    peaks = {"predicted": activations(job, layouts[0], setup.tokens).peak, "measured": measured}
    error = abs(peaks["predicted"] / measured - 1)
    yield Figure("prediction", "Error of the planner's activation memory", error, "bytes", peaks, form="{:.1%}")


def flat(setup):
    """Half of the ranks with half of the tokens, and then all."""
    scale, sizes = setup.scale, (setup.ranks // 2, setup.ranks)
    for key, name, config in (("flat", "Llama", llama(scale)), ("flat-video", "Qwen3-VL with video", qwen3_vl(scale))):
        peaks = {}
        for size in sizes:
            tokens = scale.tokens * size
            batch = video(config, tokens, scale.frame) if key == "flat-video" else text([tokens], scale.vocabulary)
            contender = ours(setup, config, batch, size)
            peaks[f"{tokens:,} tokens on {size}"] = peak(setup, contender.step)
        half, whole = peaks.values()
        label = f"Peak memory of a rank, {' against '.join(reversed(peaks))}: {name}"
        yield Figure(key, label, whole / half, "bytes", peaks)


def scaling(setup):
    yield _against_one_rank("scaling", f"{setup.ranks} ranks against 1", setup, llama(setup.scale))


def mamba(setup):
    scale, kinds = setup.scale, ["linear_attention"] * 3 + ["full_attention"]
    mixer = {"mamba_n_heads": 2 * scale.heads, "mamba_d_head": scale.hidden // scale.heads}
    mixer |= {"mamba_d_state": scale.dim, "mamba_chunk_size": 64, "layer_types": kinds}
    dense = {"num_local_experts": 0, "shared_intermediate_size": scale.mlp, "num_hidden_layers": len(kinds)}
    config = AutoConfig.for_model("granitemoehybrid", **workloads.dimensions(scale, **mixer, **dense))
    label = f"Three Mamba-2 layers and one of attention, {setup.ranks} ranks against 1"
    yield _against_one_rank("mamba", label, setup, config, "model.layers.0.mamba.in_proj.weight")


def _against_one_rank(key, label, setup, config, *weight):
    batch, results = text([setup.tokens], setup.scale.vocabulary), {}
    many, one = ours(setup, config, batch), ours(setup, config, batch, size=1)
    record(results, OURS, many, *weight)
    record(results, "one rank", one, *weight)
    steps = {OURS: partial(step, many), "one rank": alone(partial(step, one))}
    return timed(key, label, setup, steps, agreement(setup, results))


def tower(setup):
    """From the pixels to the language model's inputs, and backward."""
    config = qwen3_vl(setup.scale)
    batch = video(config, setup.tokens, setup.scale.frame)
    divided, plain = ours(setup, config, batch), build(config, "sdpa", setup.device, setup.dtype)
    repeated = Contender(plain, lambda: plain(**{key: value.to(setup.device) for key, value in batch.items()}))

    def front_end(contender, weight):
        def forward():
            inputs = until(contender.model.model.language_model, contender.forward)
            features = inputs["inputs_embeds"], *inputs["deepstack_visual_embeds"]
            return sum(x.float().square().sum() for x in features) * weight / setup.tokens

        return Contender(contender.model, forward)

    contenders, results = {OURS: front_end(divided, setup.ranks), "repeated": front_end(repeated, 1)}, {}
    for name, contender in contenders.items():
        record(results, name, contender, "model.visual.blocks.0.attn.qkv.weight")
    steps = {name: partial(step, contender) for name, contender in contenders.items()}
    label = "Video sample, trainable tower, against the tower repeated on each rank"
    figure = timed("tower", label, setup, steps, agreement(setup, results))
    shares = [1 / ratio for ratio in figure.details["ratios"]]
    yield replace(figure, value=median(shares), details=figure.details | {"ratios": shares}, form="{:.3g}x the time")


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
    yield timed("first-token", label, setup, {n: run if n == OURS else alone(run) for n, run in runs.items()}, details)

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
        calls[name] = partial(until, contender.model.model.layers[0], contender.forward)
    calls[f"packed, on one of {PLANNED_RANKS} ranks"] = partial(_plan_for_a_cluster, setup, cases["packed"][1])
    calls["one document"]()  # to warm up
    times = meters.interleaved(calls, setup.rounds, setup.clock)
    label, usual = f"Planning {tokens:,} tokens, at worst", medians(times)
    yield Figure("planning", label, max(usual.values()), "s", usual, {"times": times}, "{:.3g} s")


def _plan_for_a_cluster(setup, batch):
    """A rank plans without the others, so they need not exist."""
    group = Group(nodes=tuple(rank // 8 for rank in range(PLANNED_RANKS)))
    unpadded, config = unpad(batch), llama(setup.scale)
    masks = expected_masks(unpadded, config)
    layout = rank_layouts(workload_of(config, masks, setup.dtype, setup.device, group, False), "auto")[0].layout
    placement = place(work_of(masks), layout)
    ranges = read_ranges(masking_utils.causal_mask_function, unpadded, setup.device)
    make_plan(ranges, placement, placement, layout, group.rank, group.nodes)
