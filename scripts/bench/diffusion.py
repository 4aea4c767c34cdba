"""The benchmark's row on a video diffusion model."""

import copy
from functools import partial
from unittest import mock

import torch

import sp_train

from . import meters
from .comparing import Figure, agreement, alone, compared, peak
from .contenders import OURS

PEER, ONE = "diffusers' Ulysses", "one rank"
WORDS, WEIGHT = 64, "blocks.0.attn1.to_k.weight"


def wan(setup):
    """A checkpointed step with all weights trained. The lengths divide, as diffusers needs."""
    from diffusers import WanTransformer3DModel

    scale = setup.scale
    sizes = {"num_attention_heads": scale.hidden // scale.dim, "attention_head_dim": scale.dim}
    torch.manual_seed(0)
    plain = WanTransformer3DModel(**sizes, ffn_dim=scale.mlp, text_dim=scale.hidden, num_layers=scale.layers)
    plain.to(setup.device, setup.dtype).enable_gradient_checkpointing()
    latents, text = torch.randn(1, 16, setup.tokens // 64, 16, 16), torch.randn(1, WORDS, scale.hidden)
    inputs = [x.to(setup.device, setup.dtype) for x in (latents, torch.tensor([500.0]), text)]

    models, strategy = {PEER: _peer(plain, setup)}, setup.attention.removeprefix("sp_")
    for name, size in (ONE, 1), (OURS, setup.ranks):
        sp_train.enable(size=size)
        models[name] = sp_train.parallelize(copy.deepcopy(plain), strategy=strategy)
    results = {}

    def step(name):
        loss = (models[name](*inputs, return_dict=False)[0].float() - inputs[0]).square().mean()
        loss.backward()
        gradient = models[name].get_parameter(WEIGHT).grad
        models[name].zero_grad()
        return loss, gradient

    def record(name):
        loss, gradient = step(name)
        share = setup.ranks if name == PEER else 1  # its ranks' gradients have to be added, and not averaged
        results[name] = float(meters.mean(loss)), meters.mean(gradient).cpu() * share

    peaks = {name: peak(setup, partial(record, name)) for name in (OURS, PEER)}
    record(ONE)
    label, checked = f"Wan on {setup.tokens:,} tokens, checkpointed", agreement(setup, results)
    steps = {OURS: partial(step, OURS), PEER: partial(step, PEER), ONE: alone(partial(step, ONE))}
    times = meters.interleaved(steps, setup.rounds, setup.clock)
    yield compared("wan", label, {name: times[name] for name in (OURS, PEER)}, checked)
    yield Figure("wan-memory", "The same, peak memory", peaks[OURS] / peaks[PEER], "bytes", peaks)
    label = f"The same, {setup.ranks} ranks against 1"
    yield compared("wan-scaling", label, {name: times[name] for name in (OURS, ONE)}, checked)


def _peer(plain, setup):
    from diffusers import ContextParallelConfig

    model, config = copy.deepcopy(plain), ContextParallelConfig(ulysses_degree=setup.ranks)
    if setup.device.type != "cpu":
        model.enable_parallelism(config=config)
        return model
    # diffusers asks for the accelerator, and a CPU has none.
    with (
        mock.patch.object(torch._C, "_get_accelerator", lambda *_: setup.device),
        mock.patch.object(torch.accelerator, "device_count", lambda: 1),
    ):
        model.enable_parallelism(config=config)
    return model
