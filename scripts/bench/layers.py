"""The benchmark's rows on tiled layers."""

from dataclasses import replace
from functools import partial

import torch
from transformers import AutoConfig

from .comparing import Figure, agreement, peak, record, step, timed
from .contenders import OURS, ours
from .workloads import SCALES, dimensions, llama, qwen3_vl, text, video

TILED, WHOLE = "tiled layers", "whole layers"
KEPT = 2  # hidden states that a layer keeps for each token: its input, and its attention's output


def tiled(setup):
    workload, results = (setup, llama(setup.scale), text([setup.tokens], setup.scale.vocabulary)), {}
    contenders = {OURS: ours(*workload, tiled_layers=False), TILED: ours(*workload, tiled_layers=True)}
    for name, contender in contenders.items():
        record(results, name, contender)
    steps = {name: partial(step, contender) for name, contender in contenders.items()}
    figure = timed("tiled", "One document with tiled layers", setup, steps, agreement(setup, results))
    yield replace(figure, form="{:.3g}x the time")


def working(setup):
    """A rank's whole peak over its tokens, less what the one layer keeps. So no added token costs more than this."""
    scale = replace(setup.scale, layers=1)
    if scale.hidden == SCALES["cpu"].hidden:  # an 8B model's proportions, and pixels for several chunks of frames
        scale = replace(scale, hidden=512, mlp=1536, heads=32, kv_heads=8, dim=16, tower=(2, 64, 256, 2, 8))
    setup = replace(setup, scale=scale, dtype=torch.bfloat16, attention="sp_ulysses")
    experts = {"num_experts": 12, "num_experts_per_tok": 8, "moe_intermediate_size": scale.mlp // 8}
    dense = AutoConfig.for_model("qwen3", **dimensions(scale))
    routed = AutoConfig.for_model("qwen3_moe", **dimensions(scale, output_router_logits=True, **experts))
    for key, name, config, mode, length in (
        ("working", "Qwen3", dense, TILED, 4 * scale.tokens),
        ("working-experts", "Qwen3-MoE with 8 active experts and the router's loss", routed, TILED, 4 * scale.tokens),
        ("working-video", "Qwen3-VL with video and a trained tower", qwen3_vl(scale), TILED, 4 * scale.tokens),
        ("working-whole", "Qwen3", dense, WHOLE, 2 * scale.tokens),
    ):
        most = _peak(setup, config, length, mode == TILED)
        states = most / length / (scale.hidden * setup.dtype.itemsize) - KEPT
        label = f"Working memory for each token, {mode}: {name}"
        yield Figure(key, label, states, "bytes", {f"{length:,} tokens a rank": most}, form="{:.1f} hidden states")


def _peak(setup, config, length, tiled_layers):
    scale, tokens = setup.scale, length * setup.ranks
    batch = video(config, tokens, scale.frame) if hasattr(config, "vision_config") else text([tokens], scale.vocabulary)
    # Documents of four frames, to save time. Under Ulysses, memory does not depend on their length.
    batch["cu_seq_lens_q"] = torch.tensor([*range(0, tokens, scale.frame**2 + 8), tokens], dtype=torch.int32)
    tile = 256 if setup.device.type == "cpu" else None
    contender = ours(setup, config, batch, tiled_layers=tiled_layers, tile_tokens=tile)
    return peak(setup, contender.step)
