"""The Python recipes, on tiny models."""

import json
import math
import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from PIL import Image
from transformers import AutoModelForImageTextToText

from tests.data.helpers import write_video
from tests.models.test_costs import Operations
from tests.support.parity import assert_exact
from tests.support.processors import save_tiny_model
from tests.support.training import fresh_engines, whole_weights

pytestmark = pytest.mark.slow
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


def grpo(folder, plain):
    words = "--use_cpu --bf16 False --learning_rate 4 --max_grad_norm 0 --optim sgd --max_steps 2 --logging_steps 1"
    words += " --lora_rank 2 --frames 4 --max_completion_length 6 --save_strategy no"
    paths = "--model", folder / "model", "--data", folder / "questions.jsonl", "--output_dir", folder / f"out{plain}"
    load, tokens = AutoModelForImageTextToText.from_pretrained, []

    def counted(name, attn_implementation):
        model = load(name, attn_implementation="sdpa" if plain else attn_implementation)
        model.model.visual.patch_embed.register_forward_hook(lambda _, args, output: tokens.append(len(output)))
        return model

    with mock.patch.object(AutoModelForImageTextToText, "from_pretrained", counted):
        trainer = run("grpo_video.py", *paths, "--size", dist.get_world_size(), *words.split())
    rewards = [entry["reward"] for entry in trainer.state.log_history if "loss" in entry]
    return (
        {name: weight for name, weight in whole_weights(trainer.model).items() if "lora_B" in name},
        rewards,
        sum(tokens),
    )


def test_video_grpo_learns_as_the_plain_trainer_does_and_encodes_each_frame_once(ranks, tmp_path):
    save_tiny_model("qwen3_vl", tmp_path / "model")
    write_video(tmp_path / "clip.mp4")
    rows = [{"video": "clip.mp4", "question": f"What is {word}?", "answer": "the quick brown fox"} for word in "AB"]
    (tmp_path / "questions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    ((wanted, wanted_rewards, wanted_patches),) = ranks(1, grpo, tmp_path, plain=True)
    results = ranks(2, grpo, tmp_path, plain=False)
    for weights, rewards, _ in results:
        assert_exact(weights, wanted)  # they start at zero
        assert rewards == pytest.approx(wanted_rewards)
    assert sum(patches for *_, patches in results) == wanted_patches / 8
    assert (tmp_path / "outFalse" / "adapter_model.safetensors").exists()
