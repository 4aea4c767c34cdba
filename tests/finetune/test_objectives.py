"""A step's loss is a mean over its labelled tokens, or over its pairs, however they fall into micro-batches."""

import json
import math

import peft
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from tests.finetune.jobs import stop_after, succeed
from tests.finetune.lesson import (
    SGD,
    SGD_RATE,
    assert_same_updates,
    batches_of,
    logged,
    parameters,
    plain_sgd,
    write_chats,
)
from tests.support.processors import save_tiny_model
from tests.support.videos import write_video


def smoothed(model, batch):
    logits = model(**batch | {"labels": None}).logits[:, :-1].flatten(0, 1)
    return torch.nn.functional.cross_entropy(logits, batch["labels"][:, 1:].flatten(), label_smoothing=0.2)


@pytest.mark.parametrize(
    ("words", "loss_of"),
    [
        (["--size", 1, "--gradient-accumulation-steps", 2], lambda model, batch: model(**batch).loss),
        pytest.param(
            ["--per-device-train-batch-size", 2, "--gradient-accumulation-steps", 2, "--label-smoothing-factor", 0.2],
            smoothed,
            marks=pytest.mark.slow,
        ),
    ],
    ids=["two groups", "smoothed"],
)
def test_qwen_vl_takes_the_mean_over_labelled_tokens(ranks, output, tmp_path, words, loss_of):
    """Five rows in steps of four: the last step, and the last round of an evaluation, leave one group idle."""
    base = save_tiny_model("qwen3_vl", tmp_path / "model")
    chats = write_chats(tmp_path / "chats.jsonl", rows=5, media="image")
    succeed(2, "--model", base, "--data", chats, "--eval-data", chats, "--output", output, *SGD, *words)

    model = AutoModelForImageTextToText.from_pretrained(base)
    start, (everything,) = parameters(model), batches_of(chats, base, rows=5)
    before = loss_of(model, everything).item()
    assert logged(output) == pytest.approx(plain_sgd(model, batches_of(chats, base, rows=4), loss_of), rel=1e-5)
    assert logged(output, "eval_loss") == pytest.approx([before, loss_of(model, everything).item()], rel=1e-5)
    assert_same_updates(parameters(AutoModelForImageTextToText.from_pretrained(output)), parameters(model), start)


@pytest.mark.slow
def test_a_video_that_is_damaged_late_counts_for_nothing(ranks, output, tmp_path):
    """It shares the first step with a sound row, and has the second step to itself."""
    base, video = save_tiny_model("qwen3_vl", tmp_path / "model"), tmp_path / "damaged.mp4"
    write_video(video, range(200))
    content = bytearray(video.read_bytes())
    end = content.index(b"moov") - 4
    content[end * 4 // 5 : end] = bytes(end - end * 4 // 5)
    video.write_bytes(content)
    sound = write_chats(tmp_path / "sound.jsonl", rows=1)
    damaged = json.dumps(json.loads(sound.read_text()) | {"videos": [video.name]}) + "\n"
    (tmp_path / "all.jsonl").write_text(damaged + sound.read_text() + damaged)

    words = ["--model", base, "--data", tmp_path / "all.jsonl", "--output", output, "--skip-bad-rows", *SGD]
    assert "Step 2 changes no weight" in succeed(2, *words, "--gradient-accumulation-steps", 2)
    model = AutoModelForImageTextToText.from_pretrained(base)
    start = parameters(model)
    assert logged(output) == pytest.approx(plain_sgd(model, batches_of(sound, base, rows=1)), rel=1e-5)
    assert_same_updates(parameters(AutoModelForImageTextToText.from_pretrained(output)), parameters(model), start)


@pytest.mark.slow
def test_rows_are_grouped_only_if_the_model_will_share_their_prefix(lesson, output, tmp_path):
    system = {"role": "system", "content": "A long document. " * 200}
    rows = [json.loads(line) for line in lesson.data.read_text().splitlines()[:2]]
    (tmp_path / "d.jsonl").write_text(
        "".join(json.dumps({"messages": [system, *row["messages"]]}) + "\n" for row in rows)
    )
    (tmp_path / "adapters.py").write_text("print('the adapters are registered')")
    (tmp_path / "r.yaml").write_text("lora: {lora_dropout: 0.1}\nadapters: adapters.py")
    command = [tmp_path / "r.yaml", "--model", lesson.model, "--data", tmp_path / "d.jsonl", "--group-by-prefix", 2]
    log = succeed(1, *command, "--output", output)
    assert "dropout is on" in log and "the adapters are registered" in log and len(logged(output)) == 2
    succeed(1, *command, "--output", tmp_path / "shared", "--no-lora")
    assert len(logged(tmp_path / "shared")) == 1


def write_pairs(path, rows, media=None):
    """The lesson's chats, with a rejected answer for each."""
    pairs = []
    for line in write_chats(path, rows, media).read_text().splitlines():
        row = json.loads(line)
        question, answer = row.pop("messages")
        rejected = answer | {"content": "No" + "!" * len(pairs)}
        pairs.append(row | {"prompt": [question], "chosen": [answer], "rejected": [rejected]})
    path.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    return pairs


def train_with_trl(base, pairs, folder):
    import datasets
    import trl

    class InOrder(trl.DPOTrainer):
        def _get_train_sampler(self, dataset):
            return torch.utils.data.SequentialSampler(dataset)

    sgd = {"optim": "sgd", "learning_rate": SGD_RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    run = {"per_device_train_batch_size": 4, "num_train_epochs": 2, "logging_steps": 1, "save_strategy": "no"}
    trainer = InOrder(
        AutoModelForCausalLM.from_pretrained(base),
        AutoModelForCausalLM.from_pretrained(base),
        trl.DPOConfig(folder, beta=0.3, use_cpu=True, bf16=False, **sgd, **run),
        train_dataset=datasets.Dataset.from_list(pairs),
        processing_class=transformers.AutoTokenizer.from_pretrained(base),
    )
    # This tokenizer merges the two line breaks at a prompt's end, but not before an answer. So TRL would score them.
    trainer.train_dataset = trainer.train_dataset.map(
        lambda row: (
            {"prompt_ids": row["prompt_ids"] + row["chosen_ids"][:2]}
            | {key: row[key][2:] for key in ("chosen_ids", "rejected_ids")}
        )
    )
    trainer.train()
    return parameters(trainer.model), trainer.state.log_history[:-1]


@pytest.mark.slow
def test_dpo_gives_trls_losses_and_weights_also_when_it_is_stopped(ranks, lesson, output, tmp_path):
    pairs = write_pairs(tmp_path / "pairs.jsonl", rows=5)
    command = ["--model", lesson.model, "--data", tmp_path / "pairs.jsonl", "--output", output, "--dpo-beta", 0.3, *SGD]
    command += ["--num-train-epochs", 2, "--gradient-accumulation-steps", 2, "--deepspeed", "zero3"]
    stop_after(2, 2, *command, "--size", 1, midway=True)
    succeed(2, *command, "--size", 2)

    ((expected, history),) = ranks(1, train_with_trl, lesson.model, pairs, str(tmp_path / "trl"))
    ranks.stop(1)
    for key in ("loss", "rewards/chosen", "rewards/rejected", "rewards/margins"):
        assert logged(output, key) == pytest.approx([entry[key] for entry in history], rel=1e-4, abs=2e-5), key
    start = parameters(AutoModelForCausalLM.from_pretrained(lesson.model))
    assert_same_updates(parameters(AutoModelForCausalLM.from_pretrained(output)), expected, start)


def dpo_loss(model, batch):
    def logprobs():
        logits = model(**batch | {"labels": None}).logits[:, :-1].transpose(1, 2)
        return -torch.nn.functional.cross_entropy(logits, batch["labels"][:, 1:], reduction="none").sum(1)

    with torch.no_grad(), model.disable_adapter():
        reference = logprobs()
    chosen, rejected = (logprobs() - reference).chunk(2)
    return -torch.nn.functional.logsigmoid(0.1 * (chosen - rejected)).mean()


@pytest.mark.slow
@pytest.mark.parametrize(("media", "stage"), [("image", "zero3"), ("video", "zero2")])
def test_dpo_trains_an_adapter_on_media(ranks, output, tmp_path, media, stage):
    base, pairs = save_tiny_model("qwen3_vl", tmp_path / "model"), tmp_path / "pairs.jsonl"
    write_pairs(pairs, rows=4, media=media)
    words = ["--model", base, "--data", pairs, "--eval-data", pairs, "--output", output, "--deepspeed", stage, *SGD]
    succeed(2, *words, "--dpo", "--lora", "--gradient-accumulation-steps", 2, "--save-steps", 1, "--eval-steps", 9)

    def adapted(folder):
        plain = AutoModelForImageTextToText.from_pretrained(base)
        return peft.PeftModel.from_pretrained(plain, folder, is_trainable=True)

    model = adapted(output / "checkpoint-1")
    start, batches = parameters(model), batches_of(pairs, base, rows=2, preference=True)
    assert logged(output) == pytest.approx([math.log(2), *plain_sgd(model, batches[1:], dpo_loss)], rel=1e-5)
    assert_same_updates(parameters(adapted(output)), parameters(model), start)
    held_out = sum(dpo_loss(model, batch).item() for batch in batches) / 2
    assert logged(output, "eval_loss") == pytest.approx([math.log(2), held_out], rel=1e-5)


@pytest.mark.slow
def test_in_bf16_a_whole_reference_model_starts_equal_to_the_policy(lesson, output, tmp_path):
    write_pairs(tmp_path / "pairs.jsonl", rows=1)
    succeed(2, "--model", lesson.model, "--data", tmp_path / "pairs.jsonl", "--output", output, "--dpo", "--bf16")
    assert logged(output, "rewards/chosen") == logged(output, "rewards/rejected") == [0]
