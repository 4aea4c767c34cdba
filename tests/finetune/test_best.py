"""Measures during a run, the best checkpoint, and early stopping."""

import json

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.finetune.jobs import stop_after, succeed
from tests.finetune.lesson import SGD, assert_same, checkpoints, logged, weights, write_chats
from tests.support.processors import save_tiny_model


@pytest.mark.slow
def test_it_stops_early_across_a_resume_and_ends_with_the_best_model(lesson, output):
    # The highest loss counts as the best, so the first step's is. No save is due at that step.
    command = [lesson.recipe, "--output", output, "--eval-data", lesson.data, "--eval-steps", 1, "--save-steps", 100]
    command += ["--early-stopping", 3, "--metric-for-best-model", "eval_loss", "--greater-is-better"]
    command += ["--per-device-eval-batch-size", 11]
    stop_after(2, 1, *command)
    assert "Stopping early" in succeed(1, *command)
    assert len(logged(output)) == 4 and checkpoints(output)[0] == 1
    assert_same(weights(output), weights(output / "checkpoint-1"), tolerance=0)


@pytest.mark.slow
@pytest.mark.parametrize("engine", [("--deepspeed", "zero3"), ("--ep-size", 2, "--lora")], ids=["zero3", "divided"])
def test_a_measure_of_generated_answers_is_that_of_stock_transformers(ranks, output, tmp_path, engine):
    base, chats = save_tiny_model("qwen3_moe", tmp_path / "model"), write_chats(tmp_path / "chats.jsonl", rows=3)
    (tmp_path / "own.py").write_text("def weight(prediction, reference, row):\n    return sum(map(ord, prediction))")
    evaluation = {"measures": [f"{tmp_path / 'own.py'}:weight"], "max_new_tokens": 3}
    (tmp_path / "r.yaml").write_text(json.dumps({"evaluation": evaluation, "size": 1}))
    command = [tmp_path / "r.yaml", "--model", base, "--data", chats, "--eval-data", chats, "--output", output, *SGD]
    log = succeed(
        2, *command, *engine, "--save-steps", 1, "--load-best-model-at-end", "--metric-for-best-model", "weight"
    )

    model, tokenizer, weights = AutoModelForCausalLM.from_pretrained(output), AutoTokenizer.from_pretrained(output), []
    for line in chats.read_text().splitlines():
        question = json.loads(line)["messages"][:1]
        prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
        answer = model.generate(**prompt, max_new_tokens=3)[0, prompt["input_ids"].shape[1] :]
        weights.append(sum(map(ord, tokenizer.decode(answer, skip_special_tokens=True).strip())))
    assert max(logged(output, "eval_weight")[1:]) == pytest.approx(sum(weights) / 3) and ", weight " in log
