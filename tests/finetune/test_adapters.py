"""Adapters and changed models: going on from one, merging, QLoRA, new tokens and config overrides."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from PIL import Image
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from sp_train.cli import main
from sp_train.models.loading.errors import LoadError
from sp_train.models.loading.overrides import overridden
from tests.finetune.jobs import finetune, stop_after, succeed
from tests.finetune.lesson import (
    SGD,
    assert_same_updates,
    batches_of,
    logged,
    parameters,
    plain_sgd,
    weights,
    write_chats,
)
from tests.support.processors import save_tiny_model, tiny_config, tiny_processor
from tests.test_docs import ROOT, examples

TIED = Path(__file__).with_name("released") / "model"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 10000.0}
PAIRS = ["--gradient-accumulation-steps", 2, *SGD]


def merged(adapter, folder, *words, auto=AutoModelForCausalLM):
    assert main(["merge", str(adapter), "--output", str(folder), *map(str, words)]) == 0
    return auto.from_pretrained(folder)


@pytest.mark.slow
def test_an_adapter_goes_on_and_merges(ranks, output, tmp_path, capsys):
    base = save_tiny_model("qwen3_vl", tmp_path / "model")
    chats = write_chats(tmp_path / "chats.jsonl", rows=4, media="image")
    # One that peft alone has made: it has no processor beside it.
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(AutoModelForImageTextToText.from_pretrained(base), config)
    model.save_pretrained(tmp_path / "adapter")
    command = ["--model", tmp_path / "adapter", "--data", chats, "--output", output, "--deepspeed", "zero3", *PAIRS]

    ended = finetune(1, *command, "--lora-rank", 8)
    assert ended.codes == [1] and "has r=4, and cannot go on with 8" in ended.log, ended.log
    succeed(2, *command)
    start, batches = parameters(model), batches_of(chats, base, rows=2)
    assert logged(output) == pytest.approx(plain_sgd(model, batches), rel=1e-5)
    trained = peft.PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(base), output)
    assert_same_updates(parameters(trained), parameters(model), start)

    (example,) = examples(ROOT / "docs/finetune.md")
    names = {"name": base, "adapter": str(output), "image": Image.open(tmp_path / "0.png")}
    exec(example, names)
    assert names["answer"] and "pixel_values" in names["inputs"]

    moved = shutil.move(base, tmp_path / "moved")
    assert main(["merge", str(output), "--output", str(tmp_path / "whole")]) == 1
    assert f"the base_model_name_or_path of the adapter {output}" in capsys.readouterr().err
    whole = merged(output, tmp_path / "whole", "--base", moved, auto=AutoModelForImageTextToText)
    torch.testing.assert_close(whole(**batches[0]).logits, trained(**batches[0]).logits)
    assert type(transformers.AutoProcessor.from_pretrained(tmp_path / "whole")).__name__ == "Qwen3VLProcessor"
    assert main(["merge", str(output), "--output", str(tmp_path / "whole")]) == 1
    assert "is not empty" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "size"), [("zero2", 2), ("zero3", 1)])
def test_qlora_trains_as_a_plain_loop_does(lesson, output, tmp_path, stage, size):
    pytest.importorskip("bitsandbytes")
    chats = write_chats(tmp_path / "chats.jsonl", rows=6)
    command = ["--model", lesson.model, "--data", chats, "--output", output, "--qlora", "--deepspeed", stage, *SGD]
    command += ["--size", size, "--gradient-accumulation-steps", size]
    stop_after(1, 2, *command)
    succeed(2, *command)

    def adapted(folder):
        nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
        quantization = transformers.BitsAndBytesConfig(load_in_4bit=True, **nf4)
        base = AutoModelForCausalLM.from_pretrained(lesson.model, quantization_config=quantization, device_map="cpu")
        return peft.PeftModel.from_pretrained(base, folder, is_trainable=True)

    def trainable(model):
        return {name: tensor for name, tensor in parameters(model).items() if "lora_" in name}

    model = adapted(output / "checkpoint-1")
    start = trainable(model)
    assert logged(output)[1:] == pytest.approx(plain_sgd(model, batches_of(chats, output, rows=2)[1:]), rel=1e-5)
    assert_same_updates(trainable(adapted(output)), trainable(model), start)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tied", "words"),
    [(False, ["--lora"]), (True, ["--lora", "--deepspeed", "zero3"]), (False, ["--deepspeed", "zero3"])],
    ids=["lora", "lora, tied", "full"],
)
def test_new_tokens_and_a_chat_template_are_trained_and_saved(lesson, output, tmp_path, tied, words):
    base = TIED if tied else Path(lesson.model)
    chats, template = write_chats(tmp_path / "chats.jsonl", rows=4), tmp_path / "template.jinja"
    chats.write_text(chats.read_text().replace('"content": "1', '"content": "<box>1'))
    template.write_text((base / "chat_template.jinja").read_text().replace("bos_token }}", "bos_token }}Hello"))
    words = [*words, "--new-tokens", "<box>", "--chat-template", template, "--save-steps", 1, *PAIRS]
    succeed(2, "--model", base, "--data", chats, "--eval-data", chats, "--output", output, *words)

    def load(folder):
        if "--lora" in words:
            return merged(folder, tmp_path / f"merged-{folder.name}")
        return AutoModelForCausalLM.from_pretrained(folder)

    first, last = load(output / "checkpoint-1"), load(output)
    tokenizer = transformers.AutoTokenizer.from_pretrained(last.name_or_path)
    new = tokenizer.convert_tokens_to_ids("<box>")
    assert new == len(weights(base)["model.embed_tokens.weight"]) and "Hello" in tokenizer.chat_template
    (batch,) = batches_of(chats, last.name_or_path, rows=4, allowed_special_tokens=["<box>"])
    assert (batch["labels"] == new).sum() == 4
    assert last(**batch).loss.item() == pytest.approx(logged(output, "eval_loss")[-1], rel=1e-5)

    # The second step moved the new rows by the plain model's gradient, and under LoRA no other rows.
    layers = {name: tensor for name, tensor in parameters(first).items() if len(tensor) == new + 1}
    plain_sgd(first, batches_of(chats, last.name_or_path, rows=2, allowed_special_tokens=["<box>"])[1:])
    rows = [{name: every[name][new] for name in layers} for every in (parameters(last), parameters(first), layers)]
    assert_same_updates(*rows)
    assert len(layers) == (1 if tied else 2)
    assert all(torch.equal(parameters(last)[name][:new], weights(base)[name]) == ("--lora" in words) for name in layers)


@pytest.mark.slow
@pytest.mark.parametrize("words", [[], ["--lora"]], ids=["full", "lora"])
def test_a_model_is_extended_by_its_config(lesson, output, tmp_path, words):
    base = shutil.copytree(lesson.model, tmp_path / "model")
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 32}))
    command = ["--model", base, "--data", lesson.data, "--eval-data", lesson.data, "--max-steps", 1, *SGD, *words]
    command += ["--per-device-eval-batch-size", 11]
    if not words:
        log = succeed(1, *command, "--output", tmp_path / "short")
        assert "and the model has 32 positions. To extend it" in log and "--config-overrides" in log

    overrides = "{max_position_embeddings: 128, rope_scaling: {type: yarn, factor: 4}}"
    assert "To extend it" not in succeed(2, *command, "--output", output, "--config-overrides", overrides)
    (batch,) = batches_of(lesson.data, base, rows=11)
    before = AutoModelForCausalLM.from_pretrained(base, rope_parameters=YARN, max_position_embeddings=128)
    after = merged(output, tmp_path / "merged") if words else AutoModelForCausalLM.from_pretrained(output)
    assert (after.config.rope_parameters, after.config.max_position_embeddings) == (YARN, 128)
    expected = [model(**batch).loss.item() for model in (before, after)]
    assert logged(output, "eval_loss") == pytest.approx(expected, rel=1e-6)
    if words:
        with pytest.raises(KeyError, match="needs the changes to its base model"):
            peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), output)
        adapted = peft.PeftModel.from_pretrained(before, output, subfolder="for_changed_base")
        assert adapted(**batch).loss.item() == pytest.approx(expected[1], rel=1e-6)


def config_of(family):
    return tiny_config(family, tiny_processor(family))


def test_overrides_reach_the_language_model_and_keep_its_other_rotary_settings():
    config = config_of("qwen3_vl")
    changes = {"rope_theta": "1e6", "rope_parameters": {"rope_type": "yarn", "factor": 2}, "rms_norm_eps": "1e-3"}
    changed = overridden(config, changes | {"vision_config": {"depth": 1}})
    own = {"mrope_section": [4, 2, 2], "original_max_position_embeddings": config.text_config.max_position_embeddings}
    assert changed.text_config.rope_parameters == {"rope_type": "yarn", "factor": 2.0, "rope_theta": 1e6, **own}
    assert (changed.text_config.rms_norm_eps, changed.vision_config.depth) == (1e-3, 1)
    assert overridden(config, {"vision_config": {}}).to_dict() == config.to_dict()

    gemma = overridden(config_of("gemma3"), {"rope_parameters": {"full_attention": {"rope_theta": 5}}})
    assert [rope["rope_theta"] for _, rope in sorted(gemma.text_config.rope_parameters.items())] == [5, 10000]


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("llama", {"rope_parameters": {"factr": 2}}, "Did you mean 'factor'?"),
        ("llama", {"rope_parameters": {"rope_type": "YaRN"}}, "Did you mean 'yarn'?"),
        ("llama", {"rope_parameters": {"rope_type": "yarn"}}, "factor"),
        ("llama", {"rope_parameters": {"factor": 2}}, "rope_type"),
        ("llama", {"max_position_embeddings": "long"}, "max_position_embeddings"),
        ("gemma3", {"rope_parameters": {"rope_type": "yarn", "factor": 2}}, "for each kind of layer"),
    ],
)
def test_an_override_that_would_not_do_what_it_says_is_refused(family, overrides, message):
    with pytest.raises(LoadError, match=message):
        overridden(config_of(family), overrides)
