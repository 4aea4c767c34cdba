"""The benchmark's rows on shared prefixes."""

from functools import partial

import torch
from transformers import AutoConfig

from . import meters
from .comparing import Figure, agreement, medians, peak, race, record, step, timed, until
from .contenders import OURS, UNSHARED, ours
from .workloads import dimensions, llama, qwen3_vl, text, video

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


def questions(setup):
    """Each row is the same video and then a question of its own, and the tower is trained."""
    config, own = qwen3_vl(setup.scale), setup.tokens // 128
    sample = video(config, setup.tokens // 3, setup.scale.frame)
    clip = int((sample["labels"] < 0).sum())
    asked = text([own] * QUESTIONS, setup.scale.vocabulary)
    asked["mm_token_type_ids"] = torch.zeros_like(asked["labels"])
    batch = {key: torch.cat([sample[key][:, :clip].expand(QUESTIONS, -1), asked[key]], 1) for key in asked}
    batch |= {key: sample[key].repeat(QUESTIONS, 1) for key in ("pixel_values_videos", "video_grid_thw")}

    contenders = {OURS: ours(setup, config, batch), UNSHARED: ours(setup, config, batch, share_prefixes=False)}
    results, weight = {}, "model.visual.blocks.0.attn.qkv.weight"
    peaks = {name: peak(setup, partial(record, results, name, c, weight)) for name, c in contenders.items()}
    label = f"{QUESTIONS} questions of {own} tokens about one video of {clip:,}, trainable tower"
    steps = {name: partial(step, contender) for name, contender in contenders.items()}
    yield timed("questions", label, setup, steps, agreement(setup, results))
    yield Figure("questions-memory", "The same, peak memory", peaks[OURS] / peaks[UNSHARED], "bytes", peaks)


def tree(setup):
    """A call up to its first layer, on rows that fork in two at each of 8 equal steps."""
    length, levels = setup.scale.planned // BRANCHES, BRANCHES.bit_length() - 1
    batch = text([max(length, 32 * (levels + 1))] * BRANCHES, setup.scale.vocabulary)
    for level, columns in enumerate(batch["input_ids"].tensor_split(levels + 1, 1)):
        alike = BRANCHES >> level
        columns.copy_(columns[::alike].repeat_interleave(alike, 0))
    narrow = dimensions(setup.scale, hidden_size=setup.scale.heads, intermediate_size=8, head_dim=2)
    contender = ours(setup, AutoConfig.for_model("llama", **narrow), batch | {"labels": batch["input_ids"]})
    call = partial(until, contender.model.model.layers[0], contender.forward)
    call()  # to warm up
    usual = medians(meters.interleaved({OURS: call}, setup.rounds, setup.clock))
    label = f"Planning {batch['input_ids'].numel():,} tokens in a tree of {BRANCHES} branches"
    yield Figure("tree", label, usual[OURS], "s", usual, form="{:.3g} s")
