"""Hugging Face models on one GPU, which the ranks share."""

import json
import os
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

pytest.importorskip("transformers", minversion="5.27")

from tests.support.parity import (
    STRATEGIES,
    build,
    check_cases,
    gradients,
    model_pair,
    packed,
    plain_loss,
    text_batch,
    text_cases,
    text_config,
)
from tests.support.processors import save_tiny_model
from tests.support.ranks import free_port

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")]

CONFIG = {"head_dim": 64, "use_sliding_window": True, "sliding_window": 100, "max_window_layers": 1}


def on_gpu(batch):
    return {name: tensor.cuda() for name, tensor in batch.items()}


def fp32(attention):
    model, plain = model_pair(text_config("qwen2", **CONFIG), attention, torch.nn.Module.cuda, tile_tokens=8)
    model.gradient_checkpointing_enable()
    cases = {name: (on_gpu(batch), list(map(on_gpu, alone))) for name, (batch, alone) in text_cases().items()}
    check_cases(model, plain, cases)


@pytest.mark.parametrize("attention", STRATEGIES)
def test_fp32_is_exact(ranks, attention):
    ranks(4, fp32, attention)


def bf16(attention, autocast):
    config = text_config("qwen2", **CONFIG)
    model, exact = model_pair(config, attention, torch.nn.Module.cuda, tile_tokens=64, offload_activations=True)
    plain = build(config, "sdpa").cuda()
    model.gradient_checkpointing_enable()
    documents = [text_batch([length], seed=length) for length in (600, 1, 45, 250)]
    plain_loss(exact, list(map(on_gpu, documents))).backward()
    if not autocast:
        model.bfloat16(), plain.bfloat16()
    with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
        losses = model(**on_gpu(packed(documents))).loss, plain_loss(plain, list(map(on_gpu, documents)))
    sum(losses).backward()
    ours, theirs = gradients(model, averaged=True), gradients(plain)
    for name, wanted in gradients(exact).items():
        assert (ours[name] - wanted).norm() <= 2 * (theirs[name] - wanted).norm(), name


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("attention", STRATEGIES)
def test_bf16_with_offload_is_as_close_to_fp32_as_the_plain_model(ranks, attention, autocast):
    ranks(4, bf16, attention, autocast)


def never_waits(attention, settings):
    model, _ = model_pair(text_config("qwen2", **CONFIG), attention, torch.nn.Module.cuda, tile_tokens=64, **settings)
    model.bfloat16().gradient_checkpointing_enable()
    model(**on_gpu(text_batch([300]))).loss.backward()  # the kernel is checked at its first use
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
            loss = model(**on_gpu(text_batch([500, 130, 7]))).loss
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
    from PIL import Image

    save_tiny_model(family, tmp_path / "model")
    Image.new("RGB", (64, 64), "red").save(tmp_path / "red.png")
    turns = [{"role": "user", "content": "<image>Which colour?"}, {"role": "assistant", "content": "It is red."}]
    (tmp_path / "chat.jsonl").write_text((json.dumps({"messages": turns, "images": ["red.png"]}) + "\n") * 12)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--master-port", free_port(), "-m", "sp_train"]
    paths = ["--model", tmp_path / "model", "--data", tmp_path / "chat.jsonl", "--output", tmp_path / "out"]
    command = [*launcher, "finetune", *paths, "--deepspeed", engine, "--learning_rate", 0.01]
    environment = os.environ | {"DS_ACCELERATOR": "cuda"}
    done = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    history = json.loads((tmp_path / "out" / "trainer_state.json").read_text())["log_history"]
    losses = [entry["loss"] for entry in history if "loss" in entry]
    assert losses[-1] < 0.8 * losses[0]
