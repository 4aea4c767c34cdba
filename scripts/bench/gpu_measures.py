"""The four measures of scripts/one_gpu.py. Each returns its figure in words, its mark, and whether that is reached."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoConfig

import sp_train
from sp_train.comm.groups import Group
from sp_train.planning.job import Job, ZeroOptions
from sp_train.planning.rehearsal import play
from sp_train.planning.search import USABLE, Budget, options
from sp_train.planning.shape import shape_of

from . import meters
from .comparing import Setup
from .contenders import OURS, TILED, ours, peer
from .memory import peak_bytes
from .workloads import SCALES, Scale, dimensions, llama, text

QWEN = Path(__file__).parents[2] / "recipes/models/qwen3-8b.json"
ROUNDS = 3
FEW_LAYERS = 1, 3  # the difference between the two gives a layer's time, apart from the embedding's and the loss's


@dataclass(frozen=True)
class Sizes:
    scale: Scale
    attention: tuple[int, ...]  # tokens, as are the others
    step: int
    memory: int
    rehearsal: int


SIZES = {
    "cuda": Sizes(SCALES["accelerator"], (2**15, 124_900), 2**16, 4096, 2**20),
    "cpu": Sizes(SCALES["smoke"], (128, 512), 256, 64, 2048),
}


def attention(device):
    sizes = SIZES[device.type]
    ratios = {tokens: _attention_ratio(sizes.scale, tokens, device) for tokens in sizes.attention}
    figures = " and ".join(f"{ratio:.2f}x at {tokens:,} tokens" for tokens, ratio in ratios.items())
    return f"causal, forward and backward, against stock sdpa: {figures}", "0.97x", min(ratios.values()) >= 0.97


def _attention_ratio(scale, tokens, device):
    q, k, v = (
        torch.randn(1, tokens, heads, scale.dim, dtype=torch.bfloat16, device=device, requires_grad=True)
        for heads in (scale.heads, scale.kv_heads, scale.kv_heads)
    )

    def own():
        return torch.autograd.grad(sp_train.attention(q, k, v, causal=True, group=Group()), (q, k, v), q)

    def stock():
        out = scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=True, enable_gqa=True)
        return torch.autograd.grad(out.transpose(1, 2), (q, k, v), q)

    for got, wanted in zip(own(), stock(), strict=True):  # which also warms both up
        assert (got - wanted).float().norm() < 0.05 * wanted.float().norm()
    return _speed_up(own, stock)


def step(device):
    tokens = SIZES[device.type].step
    own, rival = _contenders(device, tokens)
    speed, size = _speed_up(own.step, rival.step), peak_bytes(own.step, device) / peak_bytes(rival.step, device)
    figure = f"checkpointed, on {tokens:,} tokens, against {TILED}: {speed:.2f}x as fast in {size:.2f}x the memory"
    return figure, "1.2x in 1.0x", speed >= 1.2 and size <= 1


def memory(device):
    tokens = SIZES[device.type].memory
    own, rival = (peak_bytes(contender.step, device) for contender in _contenders(device, tokens))
    return f"peak at {tokens:,} tokens: {own / rival:.2f}x that of {TILED}", "1.0x", own <= rival


def _contenders(device, tokens):
    """Each has taken a step, so it is warm and has its gradients."""
    scale = replace(SIZES[device.type].scale, tokens=tokens)
    setup = Setup(scale, 1, device, torch.bfloat16, "sp_auto", ROUNDS, "wall", profile=False)
    workload = setup, llama(scale, vocab_size=scale.large_vocabulary), text([tokens], scale.large_vocabulary)
    contenders = ours(*workload), peer(TILED, *workload)
    torch.testing.assert_close(*(contender.step().float() for contender in contenders), rtol=1e-2, atol=0)
    return contenders


def _speed_up(own, rival):
    times = meters.interleaved({OURS: own, "rival": rival}, ROUNDS, "wall")
    return median(times["rival"]) / median(times[OURS])


def rehearsal(device):
    sizes, cpu = SIZES[device.type], device.type == "cpu"
    published = json.loads(QWEN.read_text())
    config = published | dimensions(sizes.scale, num_hidden_layers=6) if cpu else published

    def job(layers):
        return Job(
            shape_of(AutoConfig.for_model(**config | {"num_hidden_layers": layers})),
            devices=8,
            cpu=cpu,
            compiles=not cpu,
        )

    layers, (fewer, more) = config["num_hidden_layers"], FEW_LAYERS
    # Every layer does the same, so that a few stand for all.
    engine = ZeroOptions(zero=3, offload_activations=True)
    budget = Budget(45e9 / USABLE, None, [8], [engine], offloads_every_layer=True)
    option = options(job(layers), budget, sizes.rehearsal)[0]
    short, long = (play.measure(job(count), option, sizes.rehearsal, device) for count in FEW_LAYERS)
    seconds = long.seconds + (layers - more) * (long.seconds - short.seconds) / (more - fewer)
    peak = long.peak  # offloaded layers add nothing to it, and room is held for the whole model's states
    figure = (
        f"a rank of 8 on {sizes.rehearsal:,} tokens of Qwen3, as {option.layout} with {option.engine}, "
        f"scaled from {fewer} and {more} layers to {layers}, with nothing sent: {seconds:.3g} s in {peak / 1e9:.3g} GB"
    )
    return figure, "300 s in 45 GB", seconds < 300 and peak < 45e9
