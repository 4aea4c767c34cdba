"""The Python recipes, on tiny models."""

import json
import math
import runpy
from pathlib import Path

import pytest
import torch
from PIL import Image

from tests.models.test_costs import Operations
from tests.support.processors import save_tiny_model
from tests.support.training import fresh_engines

RECIPES = Path(__file__).parents[2] / "recipes"


def run(name, *words):
    fresh_engines()
    return runpy.run_path(str(RECIPES / name))["main"]([str(word) for word in words])


def test_own_loop_gives_the_same_losses_on_every_engine_as_on_one_rank(ranks, tmp_path):
    save_tiny_model("llama", tmp_path)
    (tmp_path / "text").write_text("A group of ranks behaves like one big device. " * 2)
    words = "own_loop.py", "--model", tmp_path, "--text", tmp_path / "text", "--tokens", 50
    (alone,) = ranks(1, run, *words, "--size", 1)
    assert sum(alone[2:]) < sum(alone[:2])
    for engine in ("ddp", "fsdp", "deepspeed"):
        assert ranks(2, run, *words, "--engine", engine) == [pytest.approx(alone, rel=1e-5)] * 2


def dpo(folder, size):
    words = (
        "--use_cpu --bf16 False --logging_steps 1 --num_train_epochs 3 --learning_rate 0.5 --optim sgd --lora_rank 2"
    )
    paths = "--model", folder / "model", "--data", folder / "pairs.jsonl", "--output_dir", folder / f"out{size}"
    with Operations() as operations:
        trainer = run("dpo_vision.py", *paths, "--size", size, *words.split())
    vocabulary = trainer.model.config.get_text_config().vocab_size
    logits = [shape for shape in operations.shapes if shape[-1:] == (vocabulary,) and len(shape) > 1]
    weights = trainer.model.get_output_embeddings().weight.T.shape
    rows = max(torch.Size(shape[:-1]).numel() for shape in logits if shape[-2:] != weights)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry], rows


def test_vision_dpo_learns_as_one_rank_does_without_whole_logits(ranks, tmp_path):
    save_tiny_model("qwen2_5_vl", tmp_path / "model")
    for name in ("red", "blue"):
        Image.new("RGB", (64, 64), name).save(tmp_path / f"{name}.png")
    pair = {
        "images": ["red.png", "blue.png"],
        "prompt": "Which is the first? " * 5,
        "chosen": "Red",
        "rejected": "Blue",
    }
    (tmp_path / "pairs.jsonl").write_text(json.dumps(pair) + "\n")

    ((alone, _),) = ranks(1, dpo, tmp_path, 1)
    assert alone[0] == pytest.approx(math.log(2))
    assert alone[-1] < alone[0]
    for losses, rows in ranks(2, dpo, tmp_path, 2):
        assert losses == pytest.approx(alone, rel=1e-5)
        assert rows < 10  # half of the answers' tokens, and none of the prompt's
    assert (tmp_path / "out2" / "adapter_model.safetensors").exists()
