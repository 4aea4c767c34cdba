"""`sp-train finetune --ep-size`, against a plain loop in one process."""

import json
import shutil
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from sp_train.cli import main
from sp_train.kernels import fused
from tests.families.configs import text_config
from tests.finetune.jobs import finetune, spoil_steps, stop_after, succeed
from tests.finetune.lesson import (
    SGD,
    Lesson,
    assert_same,
    assert_same_updates,
    batches_of,
    logged,
    parameters,
    plain_sgd,
    weights,
    write_chats,
)
from tests.finetune.test_refusals import complaint
from tests.support.processors import save_tiny_model


@pytest.fixture(scope="module")
def lesson(tmp_path_factory, ranks):
    folder = tmp_path_factory.mktemp("experts")
    save_tiny_model("qwen3_moe", folder / "model")
    write_chats(folder / "chats.jsonl")
    return Lesson(folder)


def test_it_stops_goes_on_and_saves_what_plain_transformers_loads(lesson, output):
    command = [lesson.recipe, "--output", output, "--ep-size", 2]
    stop_after(3, 2, *command, midway=True)
    succeed(2, *command, "--size", 1)
    lesson.check(output)
    assert weights(output).keys() == weights(lesson.recipe.parent / "model").keys()
    config = json.loads((output / "config.json").read_text())
    assert config["architectures"] == ["Qwen3MoeForCausalLM"] and "distributed_config" not in config


@pytest.mark.slow
def test_it_goes_on_with_other_ranks_and_another_division(lesson, output):
    command = [lesson.recipe, "--output", output]
    # Two groups, and each expert is sharded over two ranks.
    stop_after(1, 4, *command, "--ep-size", 2, "--size", 2, "--per-device-train-batch-size", 1)
    ended = finetune(1, *command)
    assert ended.codes == [1] and "was written with divided experts" in ended.log, ended.log
    succeed(2, *command, "--ep-size", 2, "--micro-batch-tokens", 200)
    lesson.check(output)


@pytest.mark.slow
def test_in_bf16_a_stopped_run_ends_on_the_same_bits_and_skips_a_spoiled_step(lesson, output, tmp_path):
    command = [lesson.recipe, "--ep-size", 2, "--bf16", "--max-steps", 3, "--save-steps", 2, "--eval-data", lesson.data]
    command += ["--per-device-eval-batch-size", 11]
    spoil = [partial(spoil_steps, {2})]
    assert "Step 2 is skipped" in succeed(2, *command, "--output", output, hooks=spoil)
    succeed(2, *command, "--output", tmp_path / "later", "--resume-from-checkpoint", output / "checkpoint-2")
    assert_same(weights(tmp_path / "later"), weights(output), tolerance=0)
    assert logged(tmp_path / "later", "skipped_steps") == [0, 1, 1]
    assert logged(output)[0] == pytest.approx(lesson.plain["losses"][0], rel=1e-2)
    assert {tensor.dtype for tensor in weights(output).values()} == {torch.bfloat16}
    assert AutoModelForCausalLM.from_pretrained(output).dtype == torch.bfloat16


@pytest.mark.slow
@pytest.mark.parametrize("engine", [("--ep-size", 2), ("--deepspeed", "zero3")], ids=["divided", "zero3"])
def test_video_on_two_groups_with_a_tower_that_first_runs_after_resuming(ranks, output, tmp_path, engine):
    model = save_tiny_model("qwen3_vl_moe", tmp_path / "model")
    text, video = (write_chats(tmp_path / f"{media}.jsonl", 3, media).read_text() for media in (None, "video"))
    data = tmp_path / "data.jsonl"
    data.write_text(text + video)  # in the second step, one group has a video and the other has none
    command = ["--model", model, "--data", data, "--output", output, *engine, "--size", 1, *SGD]
    stop_after(1, 2, *command)
    succeed(2, *command)
    plain, trained = (AutoModelForImageTextToText.from_pretrained(folder) for folder in (model, output))
    start = parameters(plain)
    plain_sgd(plain, batches_of(data, model, 2))
    assert_same_updates(parameters(trained), parameters(plain), start)


@pytest.mark.slow
def test_dpo_and_the_best_model_are_those_under_zero(lesson, tmp_path):
    data = tmp_path / "pairs.jsonl"
    pairs = ({"prompt": f"Count to {n}.", "chosen": "1 2 3 4"[: 2 * n - 1], "rejected": "No."} for n in (1, 2, 3))
    data.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    command = ["--model", lesson.model, "--data", data, "--eval-data", data, "--dpo", *SGD, "--save-steps", 1]
    command += ["--load-best-model-at-end", "--metric-for-best-model", "loss", "--greater-is-better", "--max-steps", 2]
    command += ["--per-device-eval-batch-size", 3]
    succeed(2, *command, "--output", tmp_path / "zero")
    succeed(2, *command, "--output", tmp_path / "divided", "--ep-size", 2)
    assert_same_updates(*(weights(folder) for folder in (tmp_path / "divided", tmp_path / "zero", Path(lesson.model))))
    assert_same(weights(tmp_path / "divided"), weights(tmp_path / "divided/checkpoint-1"), tolerance=0)


SAVERS = {"tiled_layers": True, "tile_tokens": 19, "offload_activations": True}
MIXTURES = {
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},  # its experts' matrices are the other way round
    "glm4_moe": {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "head_dim": 8},
}


def compile_small_calls_without_a_compiler():
    def backend(graph, inputs):
        print("a graph is compiled")
        return graph

    torch.compile, fused.FEWEST_VALUES["cpu"] = partial(torch.compile, backend=backend), 1


def save_mixture(family, folder):
    """With the lesson's tokenizer."""
    save_tiny_model("qwen3_moe", folder)
    if family != "qwen3_moe":
        vocabulary = {"vocab_size": AutoConfig.from_pretrained(folder).vocab_size}
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(text_config(family, **vocabulary, **MIXTURES[family])).save_pretrained(folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "world", "settings"),
    [
        ("qwen3_moe", 2, {"ep_size": 2, "size": 1, "sp_train": SAVERS, "training": {"torch_compile": True}}),
        ("gpt_oss", 4, {"ep_size": 2, "size": 2}),  # each expert's adapter has two copies
        ("qwen3_moe", 2, {"deepspeed": "zero3", "size": 1, "sp_train": {"tiled_mlp": True, "tile_tokens": 16}}),
    ],
    ids=["tiled, offloaded and compiled", "copies", "zero3"],
)
def test_lora_reaches_the_experts_goes_on_and_merges(ranks, output, tmp_path, family, world, settings):
    base, chats = save_mixture(family, tmp_path / "model"), write_chats(tmp_path / "chats.jsonl", rows=4)
    (tmp_path / "lora.yaml").write_text(json.dumps(settings | {"lora": {"r": 2, "init_lora_weights": False}}))
    command = [tmp_path / "lora.yaml", "--model", base, "--data", chats, "--output", output, *SGD]
    if "training" not in settings:  # tiles and compilation leave nothing in a checkpoint
        stop_after(1, 2, *command, "--size", 1)
    log = succeed(world, *command, "--save-steps", 1, hooks=[compile_small_calls_without_a_compiler])
    assert "LoRA is on experts, k_proj" in log
    assert ("a graph is compiled" in log) == ("training" in settings)

    def adapted(folder):
        return peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), folder, is_trainable=True)

    plain, trained = adapted(output / "checkpoint-1"), adapted(output)
    start, batches = parameters(plain), batches_of(chats, base, rows=2)
    assert logged(output)[1:] == pytest.approx(plain_sgd(plain, batches[1:]), rel=1e-5)
    assert_same_updates(parameters(trained), parameters(plain), start)
    assert main(["merge", str(output), "--output", str(tmp_path / "merged")]) == 0
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(merged(**batches[0]).logits, trained(**batches[0]).logits)


REFUSED = {
    "--deepspeed zero3": "takes the place of DeepSpeed's ZeRO",
    "--ep-size 3": "Set --ep-size to one of 2",
    "--model dense": "A llama model has no experts",
    "--qlora": "cannot be used with QLoRA",
    "dora.yaml": "Use plain LoRA",
    "--fp16": "cannot be used with fp16",
    "--optim adafactor": "cannot be used with optim=adafactor",
    "--new-tokens <new>": "cannot grow",
}


def test_what_cannot_work_is_refused_before_weights_load(fresh_ranks, lesson, tmp_path):
    shutil.copytree(lesson.model, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    save_tiny_model("llama", tmp_path / "dense")
    (tmp_path / "dora.yaml").write_text("lora: {use_dora: true}")
    common = ["--model", "model", "--data", str(lesson.data), "--output", "out", "--ep-size", "2"]
    for words, message in REFUSED.items():
        for code, printed in fresh_ranks(2, complaint, tmp_path, common + words.split()):
            assert code == 1 and message in printed, words
    assert not list(tmp_path.glob("out/*"))
