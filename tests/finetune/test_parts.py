"""Frozen parts, a learning rate for each part, and Muon, against plain loops."""

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from sp_train.finetune.parts import parts_of
from tests.finetune.jobs import stop_after, succeed
from tests.finetune.lesson import (
    SGD,
    SGD_RATE,
    assert_same_updates,
    batches_of,
    in_turn,
    parameters,
    write_chats,
)
from tests.support.processors import save_tiny_model, tiny_model


@pytest.mark.parametrize(
    ("family", "projector"),
    [
        ("qwen3_vl", ("visual.merger.", "visual.deepstack_merger_list.")),
        ("gemma3", ("multi_modal_projector.",)),
        ("smolvlm", ("connector.",)),
        ("qwen2_5_omni", ("visual.merger.", "audio_tower.proj.")),
    ],
)
def test_the_projector_is_found_inside_the_tower_or_beside_it(family, projector):
    model = tiny_model(family)
    parts = parts_of(model)
    for name, weight in model.named_parameters():
        in_tower = any(word in name for word in ("visual.", "vision_", "audio_tower."))
        expected = "projector" if any(word in name for word in projector) else "tower" if in_tower else "language_model"
        assert parts[weight] == expected, name


@pytest.mark.parametrize(
    ("words", "rates"),
    [
        (["--freeze", "tower", "language_model"], {"merger": SGD_RATE}),
        pytest.param(
            ["--learning-rates", "{tower: 0.3, projector: 0.02}", "--deepspeed", "zero3"],
            {"merger": 0.02, "visual": 0.3, "": SGD_RATE},
            marks=pytest.mark.slow,
        ),
        pytest.param(
            ["--lora", "--learning-rates", "{projector: 0.02}"],
            {"modules_to_save": 0.02, "lora_": SGD_RATE},
            marks=pytest.mark.slow,
        ),
    ],
    ids=["projector alone", "three rates", "lora and projector"],
)
def test_each_part_is_trained_at_its_own_rate(ranks, output, tmp_path, words, rates):
    """`rates` go by the first word that a parameter's name has. The second step is compared."""
    base = save_tiny_model("qwen3_vl", tmp_path / "model")
    chats = write_chats(tmp_path / "chats.jsonl", rows=2, media="image")
    succeed(2, "--model", base, "--data", chats, "--output", output, "--save-steps", 1, *SGD, *words)

    def load(folder):
        if "--lora" not in words:
            return AutoModelForImageTextToText.from_pretrained(folder)
        return peft.PeftModel.from_pretrained(
            AutoModelForImageTextToText.from_pretrained(base), folder, is_trainable=True
        )

    model = load(output / "checkpoint-1")
    start, expected = parameters(model), parameters(model)
    model(**batches_of(chats, base, rows=1)[1]).loss.backward()
    for word in rates:
        assert any(word in name and weight.grad is not None for name, weight in model.named_parameters())
    for name, weight in model.named_parameters():
        if rate := next((rate for word, rate in rates.items() if word in name and weight.grad is not None), None):
            expected[name] -= rate * weight.grad
    assert_same_updates(parameters(load(output)), expected, start)


def eager_muon_in_fp32():
    """DeepSpeed compiles it for each shape, which takes long on a CPU. Rounding to bf16 would hide an error of 5%."""
    from deepspeed.runtime.zero.muon import original_muon

    torch._dynamo.config.disable = True
    original_muon.ns_compute_dtype = lambda method: torch.float32


@pytest.mark.slow
@pytest.mark.parametrize("stage", [in_turn(["zero2", "zero3", "zero3-offload"])])
def test_muon_gives_the_updates_of_torchs_own_also_when_it_is_stopped(lesson, output, tmp_path, stage, monkeypatch):
    base = save_tiny_model("qwen3_moe", tmp_path / "model")
    command = ["--model", base, "--data", lesson.data, "--output", output, "--deepspeed", stage]
    command += [*SGD, "--optim", "muon", "--learning-rate", 1e-3, "--weight-decay", 10, "--adam-epsilon", 1e-3]
    command += ["--gradient-accumulation-steps", 6]
    stop_after(1, 2, *command, hooks=[eager_muon_in_fp32])
    succeed(2, *command, hooks=[eager_muon_in_fp32])

    model = AutoModelForCausalLM.from_pretrained(base)
    start, named = parameters(model), dict(model.named_parameters())
    hidden = [weight for name, weight in named.items() if "_proj" in name]
    matrices = [matrix for weight in hidden for matrix in weight.detach().view(-1, *weight.shape[-2:])]  # by expert
    others = [weight for name, weight in named.items() if "_proj" not in name]
    groups = [{"params": [weight], "weight_decay": 10 * (weight.ndim > 1)} for weight in others]
    adamw = torch.optim.AdamW(groups, lr=1e-3, eps=1e-3)
    muon = torch.optim.Muon(matrices, lr=1e-3, weight_decay=10, adjust_lr_fn="match_rms_adamw")
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    for batch in batches_of(lesson.data, base, rows=6):
        model(**batch).loss.backward()
        gradients = (matrix for weight in hidden for matrix in weight.grad.view(-1, *weight.shape[-2:]))
        for matrix, gradient in zip(matrices, gradients, strict=True):
            matrix.grad = gradient
        muon.step()
        adamw.step()
        model.zero_grad()
    assert_same_updates(parameters(AutoModelForCausalLM.from_pretrained(output)), parameters(model), start)
