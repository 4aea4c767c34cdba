"""Checks that the `gpu` tests run over gloo, and scripts/one_gpu.py between NCCL ranks."""

import json

import torch
from PIL import Image

from tests.support.parity import (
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

CONFIG = {"head_dim": 64, "use_sliding_window": True, "sliding_window": 100, "max_window_layers": 1}


def moved(batch, device="cuda"):
    return {name: tensor.to(device) for name, tensor in batch.items()}


def exact_in_fp32(attention, device="cuda", **settings):
    config = text_config("qwen2", **CONFIG)
    model, plain = model_pair(config, attention, lambda model: model.to(device), tile_tokens=8, **settings)
    model.activation_checkpointing_enable()
    cases = {
        name: (moved(batch, device), [moved(sample, device) for sample in alone])
        for name, (batch, alone) in text_cases().items()
    }
    check_cases(model, plain, cases)


def close_in_bf16(attention, device="cuda", autocast=False, **settings):
    """On packed documents, with offload: no gradient is twice as far from fp32's as the plain model's is."""
    config = text_config("qwen2", **CONFIG)
    settings |= {"tile_tokens": 64, "offload_activations": True}
    model, exact = model_pair(config, attention, lambda model: model.to(device), **settings)
    plain = build(config, "sdpa").to(device)
    model.activation_checkpointing_enable()
    documents = [text_batch([length], seed=length) for length in (600, 1, 45, 250)]
    alone = [moved(document, device) for document in documents]
    plain_loss(exact, alone).backward()
    if not autocast:
        model.bfloat16(), plain.bfloat16()
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        losses = model(**moved(packed(documents), device)).loss, plain_loss(plain, alone)
    sum(losses).backward()
    ours, theirs = gradients(model, averaged=True), gradients(plain)
    for name, wanted in gradients(exact).items():
        assert (ours[name] - wanted).norm() <= 2 * (theirs[name] - wanted).norm(), name


def colour_lesson(family, engine, folder):
    """Writes a tiny model and its data, and returns the arguments of `sp-train` that train it."""
    save_tiny_model(family, folder / "model")
    Image.new("RGB", (64, 64), "red").save(folder / "red.png")
    turns = [{"role": "user", "content": "<image>Which colour?"}, {"role": "assistant", "content": "It is red."}]
    (folder / "chat.jsonl").write_text((json.dumps({"messages": turns, "images": ["red.png"]}) + "\n") * 12)
    paths = ["--model", folder / "model", "--data", folder / "chat.jsonl", "--output", folder / "out"]
    return ["finetune", *map(str, paths), "--deepspeed", engine, "--learning_rate", "0.01"]


def assert_learnt(folder):
    history = json.loads((folder / "out" / "trainer_state.json").read_text())["log_history"]
    losses = [entry["loss"] for entry in history if "loss" in entry]
    assert losses[-1] < 0.8 * losses[0], losses
