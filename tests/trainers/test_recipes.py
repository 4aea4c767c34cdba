"""The Python recipes, on tiny models."""

import json
import math
import runpy
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import trl
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.evaluation.cases import stock_inputs, video_rows, write_rows
from tests.models.test_costs import Operations
from tests.support.parity import assert_exact
from tests.support.processors import save_tiny_model
from tests.support.training import fresh_engines, whole_weights
from tests.support.videos import count_decoded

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


def grpo(folder, *more):
    """The LoRA weights before and after one step, its rollouts, and the frames that this rank decodes and encodes."""
    words = "--use_cpu --bf16 False --learning_rate 1 --max_grad_norm 0 --optim sgd --max_steps 1 --logging_steps 1"
    words += " --lora_rank 2 --frames 8 --frame_side 16 --max_completion_length 6 --save_strategy no"
    paths = "--model", folder / "model", "--data", folder / "questions.jsonl", "--output_dir", folder / "out"
    score, rollouts, before, patches = trl.GRPOTrainer._generate_and_score_completions, {}, {}, []

    def noted(trainer, inputs):
        before.update({name: weight.clone() for name, weight in whole_weights(trainer.model).items()})
        rollouts.update(score(trainer, inputs), rows=[item["row"] for item in inputs])
        return {key: value for key, value in rollouts.items() if key != "rows"}

    def count(module, args):
        patches.extend([len(args[0])] if type(module).__name__.endswith("PatchEmbed") else [])

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(trl.GRPOTrainer, "_generate_and_score_completions", noted))
        stack.enter_context(torch.nn.modules.module.register_module_forward_pre_hook(count))
        decoded = count_decoded(lambda *target: stack.enter_context(mock.patch.object(*target)))
        trainer = run("grpo_video.py", *paths, "--size", dist.get_world_size(), *words.split(), *more)
    return before, whole_weights(trainer.model), rollouts, decoded, sum(patches)


def plain_step(folder, before, rollouts):
    """The policy gradient of those rollouts, one at a time, with the saved processor on the video's file."""
    processor = AutoProcessor.from_pretrained(folder / "out")
    base = AutoModelForImageTextToText.from_pretrained(folder / "model")
    model, patches = peft.PeftModel.from_pretrained(base, folder / "out", is_trainable=True), 0
    model.load_state_dict(before, strict=False)
    for number, row in enumerate(rollouts["rows"]):
        inputs, new = stock_inputs(processor, folder, row), rollouts["completion_ids"][number]
        new, patches = new[rollouts["completion_mask"][number].bool()], patches + len(inputs["pixel_values_videos"])
        assert torch.equal(inputs["input_ids"][0], rollouts["prompt_ids"][number][rollouts["prompt_mask"][number] > 0])
        for key, more in (("input_ids", new), ("attention_mask", new * 0 + 1), ("mm_token_type_ids", new * 0)):
            inputs[key] = torch.cat([inputs[key], more[None]], 1)
        logprobs = model(**inputs).logits[0, -len(new) - 1 : -1].log_softmax(-1).gather(1, new[:, None])
        (logprobs.sum() * rollouts["advantages"][number] / rollouts["completion_mask"].sum()).backward()
    return {name: weight.grad for name, weight in model.named_parameters() if "lora_B" in name}, patches


def test_video_grpo_takes_the_plain_policy_gradient_and_reads_each_video_once(ranks, tmp_path):
    save_tiny_model("qwen3_vl", tmp_path / "model")
    rows = [row | {"answer": "the quick brown fox"} for row in video_rows(tmp_path)[:2]]
    write_rows(tmp_path / "questions.jsonl", rows)

    results = ranks(2, grpo, tmp_path, "--num_generations", 4)
    before, _, rollouts, *_ = results[0]
    wanted, patches = plain_step(tmp_path, before, rollouts)
    for _, after, _, decoded, _ in results:
        assert_exact({name: after[name] for name in wanted}, wanted)  # they start at zero
        assert len(decoded) == len(set(decoded))
    assert sum(own for *_, own in results) == 2 * patches / 4  # once for the rollouts, and once for the step

    # In two micro-batches, among which TRL shuffles the rollouts.
    halves = "--per_device_train_batch_size", 4, "--gradient_accumulation_steps", 2, "--steps_per_generation", 2
    (before, after, rollouts, *_), _ = ranks(2, grpo, tmp_path, "--num_generations", 4, *halves, "--beta", 0.1)
    wanted, _ = plain_step(tmp_path, before, rollouts)
    assert_exact({name: after[name] for name in wanted}, wanted)
