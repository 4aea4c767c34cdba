"""The benchmark's rows on shared prefixes."""

from functools import partial
from operator import call

import torch
from transformers import AutoConfig

from . import meters
from .comparing import Figure, agreement, medians, peak, race, record, step, timed, until
from .contenders import OURS, UNSHARED, ours
from .workloads import MEDIA_TOKENS, dimensions, llama, qwen3_vl, text, video

QUESTIONS, BRANCHES = 8, 256


def shared(setup):
    config, unit = llama(setup.scale), setup.tokens // 64
    for key, rows, common, own in (("rollouts", 8, 16 * unit, unit), ("pairs", 2, 30 * unit, 2 * unit)):
        batch = text([common + own] * rows, setup.scale.vocabulary)
        batch["input_ids"][:, :common] = batch["input_ids"][0, :common]
        label = f"{rows} rows that share {common:,} tokens and end in {own} of their own"
        yield race(key, label, setup, config, batch | {"labels": batch["input_ids"]})

    # The steps differ only before the first layer, and that difference is far below a whole step's noise.
    batch = text([17 * unit] * 8, setup.scale.vocabulary)
    looking, blind = ours(setup, config, batch), ours(setup, config, batch, share_prefixes=False)
    runs = {
        name: partial(until, c.model.model.layers[0], c.forward) for name, c in ((OURS, looking), (UNSHARED, blind))
    }
    step(looking)
    starts = medians(meters.interleaved(runs, 10 * setup.rounds, setup.clock))
    whole = medians(meters.interleaved({"a whole step": partial(step, blind)}, setup.rounds, setup.clock))
    ratio = 1 + (starts[OURS] - starts[UNSHARED]) / whole["a whole step"]
    measured = {f"{name}, up to the first layer": seconds for name, seconds in starts.items()} | whole
    yield Figure("unshared", "8 rows that share nothing", ratio, "s", measured, form="{:.4f}x the time")


def hybrids(setup):
    """Against our own step with `share_prefixes=False`."""
    unit = setup.tokens // 64
    batch = text([17 * unit] * 8, setup.scale.vocabulary)
    batch["input_ids"][:, : 16 * unit] = batch["input_ids"][0, : 16 * unit]
    batch["labels"] = batch["input_ids"]
    for key, name, config, weight in (
        ("rollouts-delta", "delta-net", qwen3_5_text(setup.scale), "model.layers.0.linear_attn.in_proj_qkv.weight"),
        ("rollouts-mamba", "Mamba-2", granite_hybrid(setup.scale), "model.layers.0.mamba.in_proj.weight"),
    ):
        label = f"8 rows that share {16 * unit:,} tokens and end in {unit}, on a {name} hybrid"
        yield from against_unshared(setup, key, label, config, batch, weight, memory=False)


def hybrid_questions(setup):
    yield from questions_on(setup, "questions-hybrid", qwen3_5(setup.scale), ", on Qwen3.5")


def hybrid_layers(scale):
    """Three mixers for each layer of attention, as in the published models."""
    return dimensions(scale, num_hidden_layers=4, layer_types=["linear_attention"] * 3 + ["full_attention"])


def qwen3_5_text(scale):
    heads = {"linear_num_key_heads": scale.heads // 2, "linear_num_value_heads": scale.heads}
    widths = dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), scale.hidden // scale.heads)
    return AutoConfig.for_model("qwen3_5_text", **hybrid_layers(scale), **heads, **widths)


def qwen3_5(scale):
    tower = qwen3_vl(scale).vision_config.to_dict()
    del tower["model_type"], tower["deepstack_visual_indexes"]
    return AutoConfig.for_model(
        "qwen3_5", text_config=qwen3_5_text(scale).to_dict(), vision_config=tower, **MEDIA_TOKENS
    )


def granite_hybrid(scale):
    width = 2 * scale.hidden // scale.heads
    mamba = {"mamba_n_heads": scale.heads, "mamba_d_head": width, "mamba_d_state": scale.dim, "mamba_chunk_size": 64}
    dense = {"num_local_experts": 0, "shared_intermediate_size": scale.mlp}
    return AutoConfig.for_model("granitemoehybrid", **hybrid_layers(scale), **mamba, **dense)


def against_unshared(setup, key, label, config, batch, weight, memory=True):
    contenders = {OURS: ours(setup, config, batch), UNSHARED: ours(setup, config, batch, share_prefixes=False)}
    results, measure = {}, partial(peak, setup) if memory else call
    peaks = {name: measure(partial(record, results, name, c, weight)) for name, c in contenders.items()}
    steps = {name: partial(step, contender) for name, contender in contenders.items()}
    yield timed(key, label, setup, steps, agreement(setup, results))
    if memory:
        yield Figure(f"{key}-memory", "The same, peak memory", peaks[OURS] / peaks[UNSHARED], "bytes", peaks)


def questions(setup):
    yield from questions_on(setup, "questions", qwen3_vl(setup.scale))


def questions_on(setup, key, config, remark=""):
    """Each row is the same video and then a question of its own, and the tower is trained."""
    own = setup.tokens // 128
    sample = video(config, setup.tokens // 3, setup.scale.frame)
    clip = int((sample["labels"] < 0).sum())
    asked = text([own] * QUESTIONS, setup.scale.vocabulary)
    asked["mm_token_type_ids"] = torch.zeros_like(asked["labels"])
    batch = {name: torch.cat([sample[name][:, :clip].expand(QUESTIONS, -1), asked[name]], 1) for name in asked}
    batch |= {name: sample[name].repeat(QUESTIONS, 1) for name in ("pixel_values_videos", "video_grid_thw")}

    label = f"{QUESTIONS} questions of {own} tokens about one video of {clip:,}, trainable tower{remark}"
    return against_unshared(setup, key, label, config, batch, "model.visual.blocks.0.attn.qkv.weight")


def tree(setup):
    """A call up to its first layer, on rows that fork in two at each of 8 equal steps."""
    length, levels = setup.scale.planned // BRANCHES, BRANCHES.bit_length() - 1
    batch = text([max(length, 32 * (levels + 1))] * BRANCHES, setup.scale.vocabulary)
    for level, columns in enumerate(batch["input_ids"].tensor_split(levels + 1, 1)):
        alike = BRANCHES >> level
        columns.copy_(columns[::alike].repeat_interleave(alike, 0))
    narrow = dimensions(setup.scale, hidden_size=setup.scale.heads, intermediate_size=8, head_dim=2)
    contender = ours(setup, AutoConfig.for_model("llama", **narrow), batch | {"labels": batch["input_ids"]})
    start = partial(until, contender.model.model.layers[0], contender.forward)
    start()  # to warm up
    usual = medians(meters.interleaved({OURS: start}, setup.rounds, setup.clock))
    label = f"Planning {batch['input_ids'].numel():,} tokens in a tree of {BRANCHES} branches"
    yield Figure("tree", label, usual[OURS], "s", usual, form="{:.3g} s")
