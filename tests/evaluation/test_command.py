"""`sp-train evaluate`, against stock transformers on one process."""

import json
from contextlib import ExitStack
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
import yaml

import sp_train
from sp_train.data import DataOptions
from sp_train.data.media.served import served_processor
from sp_train.evaluation.folder import ResultsFolder
from tests.evaluation.cases import NEW, assert_as_stock, evaluate, read_records, text_rows, video_rows, write_rows
from tests.finetune.jobs import finetune as launch
from tests.support.processors import save_tiny_model, tiny_model, tiny_processor
from tests.support.videos import count_decoded, write_video

MEDIA = {"fps": 2.0, "max_frames": 12, "max_pixels": 256}
MEDIA_FLAGS = [word for name, value in MEDIA.items() for word in ("--" + name.replace("_", "-"), value)]


def save_lively_model(family, folder):
    """With small weights, every answer would be one token over and over."""
    processor, model = tiny_processor(family), tiny_model(family)
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and "visual" not in name:
            torch.nn.init.normal_(weight, std=0.3, generator=torch.Generator().manual_seed(len(name)))
    model.generation_config.repetition_penalty = 1.3
    model.save_pretrained(folder)
    served_processor(processor, DataOptions(**MEDIA)).save_pretrained(folder)
    return folder


def counting_work(*words):
    """The frames that this rank decodes, the patches that it encodes, and the most tokens that it runs at a time."""
    from transformers.models.qwen3_vl import modeling_qwen3_vl as modeling

    patches, tokens = [], []

    def note(module, args):
        if isinstance(module, modeling.Qwen3VLVisionPatchEmbed):
            patches.append(len(args[0]))
        if isinstance(module, modeling.Qwen3VLTextMLP):
            tokens.append(args[0].shape[:-1].numel())

    with ExitStack() as stack:
        decoded = count_decoded(lambda *target: stack.enter_context(mock.patch.object(*target)))
        stack.enter_context(torch.nn.modules.module.register_module_forward_pre_hook(note))
        evaluate(*words)
    return len(decoded), sum(patches), max(tokens)


def test_video_questions_get_the_answers_and_scores_of_stock_transformers(ranks, tmp_path, output):
    model, rows = save_lively_model("qwen3_vl", tmp_path / "model"), video_rows(tmp_path)
    words = "--model", model, "--by", "kind.name"  # and the media options that its processor carries
    work = ranks(2, counting_work, *words, "--data", write_rows(tmp_path / "rows.jsonl", rows), "--output", output)
    records = assert_as_stock(output, model, tmp_path, rows)
    assert len({record["prediction"] for record in records}) > 3
    assert [set(record["scores"]) for record in records[0:6:2]] == [
        {"loss", "exact_match"},
        {"loss", "exact_match", "choice", "choice_logprob"},
        set(),
    ]

    summary = json.loads((output / "metrics.json").read_text())
    answered = [record for record in records if record["scores"]]
    losses, counts = [r["scores"]["loss"] * r["loss_tokens"] for r in answered], [r["loss_tokens"] for r in answered]
    assert summary["metrics"]["loss"] == pytest.approx(sum(losses) / sum(counts))
    assert {name: part["rows"] for name, part in summary["by"]["kind.name"].items()} == {
        "choice": 2, "free": 2, "open": 2, "(none)": 1
    }  # fmt: skip
    assert sum(part["rows"] for part in summary["by"]["length"].values()) == len(rows)
    assert (output / "by-length.png").read_bytes().startswith(b"\x89PNG")

    # Six questions, with their references and options, decode and encode as much as one about each video.
    two = write_rows(tmp_path / "two.jsonl", rows[4:6])
    least = ranks(2, counting_work, "--model", model, *MEDIA_FLAGS, "--data", two, "--output", tmp_path / "two")
    assert [own[:2] for own in work] == [own[:2] for own in least]
    assert sum(own[2] for own in work) < 0.6 * sum(record["tokens"] for record in records)

    # A video that has been replaced is answered again, and the other is not.
    write_video(tmp_path / "short.mp4", range(300, 340))
    again = ranks(2, counting_work, "--model", model, *MEDIA_FLAGS, "--data", two, "--output", tmp_path / "two")
    assert 0 < sum(own[1] for own in again) < sum(own[1] for own in least)


@pytest.mark.slow
@pytest.mark.parametrize(("world", "family", "deepspeed"), [(4, "qwen2_5_vl", "zero3"), (2, "smolvlm", "zero2")])
def test_two_groups_share_out_unequal_batches(ranks, tmp_path, output, world, family, deepspeed):
    model, rows = save_lively_model(family, tmp_path / "model"), video_rows(tmp_path)
    words = "--model", model, "--data", write_rows(tmp_path / "rows.jsonl", rows), *MEDIA_FLAGS, "--output", output
    ranks(world, evaluate, *words, "--size", world // 2, "--deepspeed", deepspeed, "--batch-size", 3)
    assert_as_stock(output, model, tmp_path, rows)


def test_short_rows_do_not_get_the_rotary_scaling_of_long_ones(ranks, tmp_path, output):
    model, rows = save_lively_model("qwen2", tmp_path / "model"), text_rows(9)[::4]
    config = json.loads((model / "config.json").read_text())
    half = (config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]) // 2
    factors = {"short_factor": [1.0] * half, "long_factor": [5.0] * half, "original_max_position_embeddings": 64}
    config["rope_parameters"] |= {"rope_type": "longrope", **factors}
    (model / "config.json").write_text(json.dumps(config))
    ranks(2, evaluate, "--model", model, "--data", write_rows(tmp_path / "rows.jsonl", rows), "--output", output)
    assert [record["tokens"] > 64 for record in assert_as_stock(output, model, tmp_path, rows)] == [False, False, True]


def killed_after(rounds, *words):
    add, calls = ResultsFolder.add, []

    def add_and_die(folder, records):
        add(folder, records)
        calls.append(1)
        if len(calls) == rounds:
            with folder.partial.open("a") as file:
                file.write('{"index": 0, "sou')
            raise OSError("killed")

    with mock.patch.object(ResultsFolder, "add", add_and_die), pytest.raises(sp_train.SequenceParallelError):
        evaluate(*words)


def test_an_adapter_on_two_groups_goes_on_after_a_kill(ranks, tmp_path, output):
    base, rows, calls = save_lively_model("qwen2", tmp_path / "base"), text_rows(9), tmp_path / "calls"
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    (tmp_path / "own.py").write_text(
        f"def odd(prediction, reference, row):\n    print(row['id'], file=open({str(calls)!r}, 'a'))\n"
        "    return int(reference) % 2 if reference != '0' else None\n"
    )
    words = "--model", tmp_path / "adapter", "--data", write_rows(tmp_path / "rows.jsonl", rows), "--output", output
    words += "--measures", "loss", f"{tmp_path}/own.py:odd", "--batch-size", 2

    ranks(2, killed_after, 1, *words, "--size", 1)
    assert len(calls.read_text().split()) == 4 and not (output / "predictions.jsonl").exists()
    ranks(2, evaluate, *words)  # on one group of two, this time
    ranks(2, evaluate, *words, "--by", "parity")  # nothing is left to do
    assert sorted(calls.read_text().split()) == [row["id"] for row in rows]
    assert_as_stock(output, model, tmp_path, rows, processor=base)
    summary = json.loads((output / "metrics.json").read_text())
    assert (summary["metrics"]["odd"], summary["scored_rows"]) == (0.5, {"loss": 9, "odd": 8})
    assert [part["odd"] for part in summary["by"]["parity"].values()] == [0, 1]


def refusals(folder):
    words = "--model", folder / "model", "--output", folder / "out"
    good, bad = ("--data", folder / "good.jsonl"), ("--data", folder / "bad.jsonl")
    for message, more in [
        ("No data is given", ()),
        ("Did you mean 'exact_match'", (*good, "--measures", "exactmatch")),
        ("has no function score", (*good, "--measures", f"{folder}/own.py:score")),
        ("Did you mean 'parity'", (*good, "--by", "party")),
        ("Unknown key 'temperatur'", (*good, "--generation", "{temperatur: 2}")),
        ("1 bad row.*\n.*row 2", bad),
        ("nothing to evaluate", (*good, "--max-length", 2)),
    ]:
        with pytest.raises(sp_train.SequenceParallelError, match=message):
            evaluate(*words, *more)
        assert not (folder / "out").exists()
    with pytest.raises(sp_train.SequenceParallelError, match=r"row \d: the measure broken failed with KeyError"):
        evaluate(*words, *good, "--measures", f"{folder}/own.py:broken")

    evaluate(*words, *bad, "--skip-bad-rows", "--measures", "loss")
    before = read_records(folder / "out")
    assert [sorted(record.get("scores", ["skipped"])) for record in before] == [["loss"], ["skipped"], ["loss"], []]
    assert [record.get("prediction") is None for record in before] == [True, True, True, False]
    with pytest.raises(sp_train.SequenceParallelError, match="another evaluation, which differs in: measures, data"):
        evaluate(*words, *good)
    assert read_records(folder / "out") == before
    dist.barrier()
    evaluate(*words, *good, "--overwrite", "--measures", "loss")
    assert len(read_records(folder / "out")) == 3


def test_bad_input_is_refused_on_every_rank_and_nothing_is_lost(ranks, tmp_path):
    save_tiny_model("llama", tmp_path / "model")
    write_rows(tmp_path / "good.jsonl", text_rows(3))
    rows = [*text_rows(1), {"messages": 7}, {"text": "A document."}, {"question": "Who?"}]
    write_rows(tmp_path / "bad.jsonl", rows)
    (tmp_path / "own.py").write_text("def broken(prediction, reference, row):\n    return row['missing']\n")
    ranks(2, refusals, tmp_path)


@pytest.mark.slow
def test_a_recipe_evaluates_what_it_has_trained_with_the_loss_of_the_run(ranks, tmp_path, output):
    save_tiny_model("qwen3_vl", tmp_path / "model")
    rows = video_rows(tmp_path)[1:3]
    data = str(write_rows(tmp_path / "rows.jsonl", rows))
    recipe = {"model": str(tmp_path / "model"), "output": str(output), "data": {"train": data, "eval": data, **MEDIA}}
    (path := tmp_path / "recipe.yaml").write_text(
        yaml.safe_dump(recipe | {"training": {"max_steps": 2, "save_steps": 1}})
    )
    assert launch(1, path).codes == [0]

    assert launch(2, path, "--max-new-tokens", NEW, command="evaluate").codes == [0, 0]
    assert_as_stock(output / "evaluation", output, tmp_path, rows)
    history = json.loads((output / "trainer_state.json").read_text())["log_history"]
    loss = json.loads((output / "evaluation" / "metrics.json").read_text())["metrics"]["loss"]
    assert loss == pytest.approx([entry["eval_loss"] for entry in history if "eval_loss" in entry][-1], rel=1e-5)

    # With no recipe, a checkpoint brings its media options along.
    ranks(2, evaluate, "--model", output / "checkpoint-1", "--data", data, "--output", tmp_path / "first")
    assert_as_stock(tmp_path / "first", output / "checkpoint-1", tmp_path, rows)
