"""Runs any of TRL's trainers on a tiny model, and compares a run on groups of two with a plain one."""

import importlib
import os

import peft
import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import sp_train
from sp_train.models.sharding import sharding_of
from tests.support.parity import build, text_config
from tests.support.processors import tiny_processor
from tests.support.training import arguments, assert_same_training, fresh_engines, whole_weights

WORDS = "the quick brown fox jumps over the lazy dog and runs far away".split()  # noqa: SIM905
UNEQUAL_LOGS = ("runtime", "per_second", "flos", "step_time", "grad_norm")  # engines report the last differently


def text(start, words):
    return " " + " ".join((WORDS * 3)[start : start + words])


def save_models(folder):
    """A policy, and with other weights a teacher and a reward model."""
    tokenizer = tiny_processor("llama")
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("pad", "bos", "eos")}
    for name, auto, options in (
        ("policy", AutoModelForCausalLM, {}),
        ("teacher", AutoModelForCausalLM, {"initializer_range": 0.2}),
        ("reward", AutoModelForSequenceClassification, {"initializer_range": 0.3, "num_labels": 1}),
    ):
        build(text_config(vocab_size=len(tokenizer), **ids, **options), auto=auto).save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)


def load(folder, name, attention):
    auto = AutoModelForSequenceClassification if name == "reward" else AutoModelForCausalLM
    return auto.from_pretrained(folder / name, attn_implementation=attention)


def lora():
    return peft.LoraConfig(r=2, lora_alpha=1, target_modules="all-linear", init_lora_weights=False)


def trl_class(path):
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)


def start(size):
    """Returns the attention name: of a plain run if `size` is None."""
    fresh_engines()
    if size:
        sp_train.enable(size=size)
    return "sp_auto" if size else "sdpa"


def config(path, folder, **options):
    return trl_class(path)(**arguments(folder / "out", bf16=False, gradient_checkpointing=False) | options)


def on_disk(rows, folder):
    """A data set that all ranks read from one file, as TRL's caches need."""
    import datasets

    path = folder / f"data{dist.get_world_size()}"
    if dist.get_rank() == 0:
        datasets.Dataset.from_list(rows).save_to_disk(path)
    dist.barrier()
    return datasets.load_from_disk(path)


def train(trainer, *companions):
    """`companions` are the trainer's other models, which must be sharded if its own is."""
    before = whole_weights(trainer.model)
    tokens = []
    embeddings = trainer.model.get_input_embeddings()
    with embeddings.register_forward_hook(lambda _, ids, output: tokens.append(output.shape[:-1].numel())):
        trainer.train()
    assert all(bool(sharding_of(model)) == bool(sharding_of(trainer.model)) for model in companions)
    history = [{k: v for k, v in entry.items() if not k.endswith(UNEQUAL_LOGS)} for entry in trainer.state.log_history]
    return {"start": before, "weights": whole_weights(trainer.model), "history": history, "tokens": sum(tokens)}


def assert_same_run(got, wanted):
    trained = [name for name, weight in wanted["weights"].items() if not torch.equal(weight, wanted["start"][name])]
    weights = got["weights"], wanted["weights"], wanted["start"]
    assert_same_training(*({name: each[name] for name in trained} for each in weights))
    for got_entry, wanted_entry in zip(got["history"], wanted["history"], strict=True):
        assert got_entry == pytest.approx(wanted_entry, rel=1e-4, abs=1e-5, nan_ok=True)


def compare(ranks, groups, run, *args, plain_options=None, **options):
    """`run(size, *args, **options)` on `groups` groups of two ranks, and plainly. Returns both runs' results."""
    plain = ranks(groups, run, None, *args, **options | (plain_options or {}))
    sharded = ranks(2 * groups, run, 2, *args, **options)
    for result in sharded:
        assert_same_run(result, plain[0])
    return sharded, plain
