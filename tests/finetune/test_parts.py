"""Frozen parts, a learning rate for each part, and Muon, against plain loops."""

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from sp_train.finetune.parts import parts_of
from tests.finetune.jobs import stop_after, succeed
from tests.finetune.lesson import SGD, SGD_RATE, assert_same_updates, batches_of, parameters, weights, write_chats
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
@pytest.mark.parametrize("stage", ["zero2", "zero3"])
def test_muon_gives_the_updates_of_torchs_own_also_when_it_is_stopped(lesson, output, stage, monkeypatch):
    command = ["--model", lesson.model, "--data", lesson.data, "--output", output, "--deepspeed", stage]
    command += [*SGD, "--optim", "muon", "--learning-rate", 1e-3, "--weight-decay", 10, "--adam-epsilon", 1e-3]
    command += ["--gradient-accumulation-steps", 4]
    stop_after(1, 2, *command, hooks=[eager_muon_in_fp32])
    succeed(2, *command, hooks=[eager_muon_in_fp32])

    model = AutoModelForCausalLM.from_pretrained(lesson.model)
    start, named = parameters(model), dict(model.named_parameters())
    hidden = [weight for name, weight in named.items() if name.endswith("proj.weight")]
    others = [{"params": [model.lm_head.weight, model.model.embed_tokens.weight], "weight_decay": 10}]
    others += [{"params": [weight for weight in named.values() if weight.ndim == 1], "weight_decay": 0}]
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    muon = torch.optim.Muon(hidden, lr=1e-3, weight_decay=10, adjust_lr_fn="match_rms_adamw")
    adamw = torch.optim.AdamW(others, lr=1e-3, eps=1e-3)
    for batch in batches_of(lesson.data, lesson.model, rows=4):
        model(**batch).loss.backward()
        muon.step()
        adamw.step()
        model.zero_grad()
    assert_same_updates(weights(output), parameters(model), start)
