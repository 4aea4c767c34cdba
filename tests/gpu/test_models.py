"""Hugging Face models on one GPU, which the ranks share."""

import os
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

pytest.importorskip("transformers", minversion="5.27")

from tests.gpu.checks import CONFIG, assert_learnt, close_in_bf16, colour_lesson, exact_in_fp32, moved
from tests.support.parity import (
    STRATEGIES,
    model_pair,
    text_batch,
    text_config,
)
from tests.support.ranks import free_port

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")]


@pytest.mark.parametrize("attention", STRATEGIES)
def test_fp32_is_exact(ranks, attention):
    ranks(4, exact_in_fp32, attention)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("attention", STRATEGIES)
def test_bf16_with_offload_is_as_close_to_fp32_as_the_plain_model(ranks, attention, autocast):
    ranks(4, close_in_bf16, attention, autocast=autocast)


def never_waits(attention, settings):
    model, _ = model_pair(text_config("qwen2", **CONFIG), attention, torch.nn.Module.cuda, tile_tokens=64, **settings)
    model.bfloat16().activation_checkpointing_enable()
    model(**moved(text_batch([300]))).loss.backward()  # the kernel is checked at its first use
    model.model.layers[0].register_forward_pre_hook(lambda *_: torch.cuda.set_sync_debug_mode("error"))
    model.model.layers[-1].register_forward_hook(lambda *_: torch.cuda.set_sync_debug_mode("default"))
    exchange = dist.all_to_all_single

    def staged_by_gloo(*args, **kwargs):
        """NCCL would not wait here."""
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("default")
        work = exchange(*args, **kwargs)
        work.wait()
        torch.cuda.set_sync_debug_mode(mode)
        return work

    def watch_backward(module, args, states):
        states.register_hook(lambda _: torch.cuda.set_sync_debug_mode("error"))

    model.model.layers[-1].register_forward_hook(watch_backward)
    model.model.embed_tokens.weight.requires_grad_(False)
    try:
        with patch.object(dist, "all_to_all_single", staged_by_gloo):
            loss = model(**moved(text_batch([500, 130, 7]))).loss
            loss.backward()
        assert torch.cuda.get_sync_debug_mode() == 2
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@pytest.mark.parametrize(
    ("attention", "settings"),
    [
        ("sp_ulysses", {"offload_activations": True}),
        ("sp_allgather", {"head_chunks": 3}),
        ("sp_ring", {"head_degree": 2}),
    ],
)
def test_no_layer_waits_for_the_device(ranks, attention, settings):
    ranks(4, never_waits, attention, settings)


@pytest.mark.parametrize(("family", "engine"), [("qwen3_vl", "zero3"), ("gemma3", "zero2")])
def test_finetune_under_nccl_and_deepspeed_learns(tmp_path, family, engine):
    pytest.importorskip("deepspeed")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--master-port", str(free_port()), "-m", "sp_train"]
    command = [*launcher, *colour_lesson(family, engine, tmp_path)]
    done = subprocess.run(command, env=os.environ | {"DS_ACCELERATOR": "cuda"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert_learnt(tmp_path)
