"""TRL's stock trainers on groups of two ranks, against a plain run on one rank a group."""

import peft
import pytest
import torch

import sp_train
from tests.support.parity import build, text_config
from tests.support.processors import tiny_processor
from tests.support.training import arguments, assert_same_training, fresh_engines, whole_weights, zero

WORDS = "the quick brown fox jumps over the lazy dog and runs far away".split()  # noqa: SIM905


def text(start, words):
    return " " + " ".join((WORDS * 2)[start : start + words])


def train(folder, kind, attention, size, lora=False, **options):
    import datasets
    import trl

    fresh_engines()
    if size:
        sp_train.enable(size=size)
    tokenizer = tiny_processor("llama")
    config = text_config(vocab_size=len(tokenizer))
    model, more = build(config, attention), {}
    if kind == "dpo" and not lora:
        more["ref_model"] = build(text_config(vocab_size=len(tokenizer), rms_norm_eps=1e-3), attention)
    options = arguments(folder, bf16=False, max_length=None, eval_strategy="epoch", learning_rate=0.5) | options
    if lora:
        more["peft_config"] = peft.LoraConfig(r=2, lora_alpha=1, target_modules="all-linear", init_lora_weights=False)
    if kind == "sft":
        rows = [{"prompt": text(i, 1 + i % 4), "completion": text(2 * i, 1 + i % 3)} for i in range(8)]
        trainer_class, args = trl.SFTTrainer, trl.SFTConfig(**options)
    else:
        rows = [
            {"prompt": text(i, 1 + i % 4), "chosen": text(i + 3, 2), "rejected": text(0, 1 + i % 2)} for i in range(8)
        ]
        trainer_class, args = trl.DPOTrainer, trl.DPOConfig(**options)
    datasets.Dataset.from_list(rows).save_to_disk(folder / f"data{torch.distributed.get_rank()}{size}")
    torch.distributed.barrier()
    data = datasets.load_from_disk(folder / f"data0{size}")

    lengths = []  # of the hidden states that reach TRL's head
    for module in filter(None, (model, more.get("ref_model"))):
        module.model.register_forward_hook(lambda _, args, outputs: lengths.append(outputs[0].shape[:2].numel()))
    torch.manual_seed(3)
    trainer = trainer_class(model, args=args, train_dataset=data, eval_dataset=data, processing_class=tokenizer, **more)
    start = whole_weights(trainer.model)
    trainer.train()
    timings = ("runtime", "per_second", "flos")
    history = [{k: v for k, v in entry.items() if not k.endswith(timings)} for entry in trainer.state.log_history]
    return start, whole_weights(trainer.model), history, max(lengths)


@pytest.mark.parametrize(
    ("world", "kind", "options"),
    [
        (4, "sft", {"gradient_accumulation_steps": 2}),
        (2, "sft", {"padding_free": True, "lora": True, "deepspeed": zero(2)}),
        (2, "dpo", {"deepspeed": zero(3)}),
        (2, "dpo", {"lora": True}),
        (4, "dpo", {"precompute_ref_log_probs": True}),
    ],
    ids=["sft", "sft packed with lora", "dpo with a reference", "dpo with lora", "dpo precomputed"],
)
def test_trl_matches_the_plain_run(ranks, tmp_path, world, kind, options):
    plain_options = options | {"deepspeed": None}
    start, weights, history, length = ranks(world // 2, train, tmp_path, kind, "sdpa", None, **plain_options)[0]
    for _, got_weights, got_history, got_length in ranks(world, train, tmp_path, kind, "sp_auto", 2, **options):
        trained = [name for name in weights if not torch.equal(weights[name], start[name])]
        assert_same_training(*({name: each[name] for name in trained} for each in (got_weights, weights, start)))
        for got, wanted in zip(got_history, history, strict=True):
            got.pop("grad_norm", None), wanted.pop("grad_norm", None)  # engines report it differently
            assert got == pytest.approx(wanted, rel=1e-4, abs=1e-5)
        assert got_length < length / 2
