"""The stock Trainer on `world` ranks in groups of `size`, against a plain run on `world / size` ranks."""

import random
import time
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from accelerate.utils import gather, gather_object, reduce
from torch.utils.data import IterableDataset
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import sp_train
from sp_train.models.loss.logits import is_hooked
from sp_train.models.sharding import sharding_of
from tests.support.parity import assert_exact, build, text_config
from tests.support.training import (
    arguments,
    assert_same_training,
    collate,
    fresh_engines,
    samples,
    whole_weights,
    zero,
)

slow = pytest.mark.slow
CONFIG = text_config(tie_word_embeddings=True)
START = whole_weights(build(CONFIG))


@pytest.fixture(autouse=True)
def saved_model(tmp_path):
    build(CONFIG).save_pretrained(tmp_path / "start")


class Streamed(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(samples(self.count))


def make_trainer(folder, attention, size, data=None, trainer_options=None, collator=collate, kind=Trainer, **options):
    fresh_engines()
    if size:
        sp_train.enable(size=size, tile_tokens=4)
    args = TrainingArguments(**arguments(folder, **options))
    data = samples(14) if data is None else data
    # Loaded after the arguments are made, so that ZeRO-3 partitions the weights as they come.
    model = AutoModelForCausalLM.from_pretrained(folder / "start", attn_implementation=attention)
    return kind(model, args, collator, data, **trainer_options or {})


def train(folder, attention, size, resume=None, baseline=False, **options):
    trainer = make_trainer(folder, attention, size, **options)
    if baseline:
        trainer.evaluate(samples(3))
    trainer.train(resume_from_checkpoint=resume)
    if stage := (options.get("deepspeed") or {}).get("zero_optimization", {}).get("stage"):
        assert trainer.model_wrapped.zero_optimization_stage() == stage
    assert not is_hooked(trainer.model.lm_head)  # an engine's hooks must not cost the tiled loss
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    return {
        "weights": whole_weights(trainer.model),
        "losses": [entry["loss"] for entry in steps],
        "schedule": [(entry["step"], entry["epoch"], entry["learning_rate"]) for entry in steps],
        "batch size": trainer.get_total_train_batch_size(trainer.args),
        "tokens": trainer.state.num_input_tokens_seen,
    }


def compare(ranks, folder, world, size, attention="sp_auto", plain_options=None, **options):
    plain = ranks(world // size, train, folder, "eager", None, **options | (plain_options or {}))[0]
    for sharded in ranks(world, train, folder, attention, size, **options):
        assert_same_training(sharded["weights"], plain["weights"], START)
        assert sharded["losses"] == pytest.approx(plain["losses"], rel=1e-5)
        for key in ("schedule", "batch size", "tokens"):
            assert sharded[key] == plain[key], key


def checkpointing(reentrant):
    return {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}


@pytest.mark.parametrize(
    ("stage", "attention", "options"),
    [
        (None, "sp_auto", {"max_grad_norm": 1.0, "include_num_input_tokens_seen": "non_padding"}),
        pytest.param(1, "sp_ring", {}, marks=slow),
        pytest.param(2, "sp_allgather", checkpointing(True), marks=slow),
        pytest.param(2, "sp_ulysses", checkpointing(False), marks=slow),
        pytest.param(3, "sp_ulysses", checkpointing(True), marks=slow),
        (3, "sp_ring", checkpointing(False) | {"max_grad_norm": 1.0}),
    ],
)
def test_two_groups_with_accumulation(ranks, tmp_path, stage, attention, options):
    engine = {"deepspeed": zero(stage)} if stage else {}
    compare(ranks, tmp_path, 4, 2, attention, gradient_accumulation_steps=3, **engine, **options)


@slow
def test_one_group_under_zero_3_is_one_process_without_an_engine(ranks, tmp_path):
    config = zero(3, train_batch_size=4)
    plain = {"deepspeed": None}
    compare(ranks, tmp_path, 2, 2, deepspeed=config, gradient_accumulation_steps=2, plain_options=plain)


def test_an_evaluation_before_training_does_not_cost_it_ddp(ranks, tmp_path):
    compare(ranks, tmp_path, 2, 2, baseline=True)


def after_an_evaluation(folder, options):
    weights = train(folder, "sp_auto", 2, baseline=True, **options)["weights"]
    torch._dynamo.reset()
    return weights


@slow
@pytest.mark.parametrize("options", [{"bf16": True}, {"torch_compile_backend": "eager", "max_steps": 2}])
def test_nor_under_autocast_or_compile(ranks, tmp_path, options):
    first, second = ranks(2, after_an_evaluation, tmp_path, options)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert not any(first[name].equal(START[name]) for name in START)


@slow
def test_tokens_counted_on_each_device_alone(ranks, tmp_path):
    compare(ranks, tmp_path, 4, 2, gradient_accumulation_steps=2, average_tokens_across_devices=False)


@pytest.mark.parametrize(
    ("world", "options"),
    [
        pytest.param(2, {}, marks=slow),
        (4, {}),
        pytest.param(4, {"accelerator_config": {"dispatch_batches": False}}, marks=slow),
    ],
)
def test_iterable_data(ranks, tmp_path, world, options):
    compare(ranks, tmp_path, world, 2, data=Streamed(11), max_steps=7, **options)


def unnormalised_loss(outputs, labels, num_items_in_batch):
    return torch.nn.functional.cross_entropy(outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()) / 2


@slow
@pytest.mark.parametrize(
    "options", [{"label_smoothing_factor": 0.2}, {"trainer_options": {"compute_loss_func": unnormalised_loss}}]
)
def test_losses_computed_outside_the_model(ranks, tmp_path, options):
    compare(ranks, tmp_path, 4, 2, gradient_accumulation_steps=2, **options)


def smoothed_logits(folder):
    trainer, logits = make_trainer(folder, "sp_auto", 2, label_smoothing_factor=0.2, max_steps=1), []
    trainer.model.register_forward_hook(lambda module, args, outputs: logits.append(outputs.logits))
    trainer.train()
    return logits


def test_label_smoothing_makes_no_whole_logits(ranks, tmp_path):
    assert ranks(2, smoothed_logits, tmp_path) == [[None], [None]]


def without_a_method(folder):
    with pytest.MonkeyPatch.context() as patches:
        patches.delattr(Trainer, "_get_num_items_in_batch")
        with pytest.raises(sp_train.SequenceParallelError, match=r"Trainer\._get_num_items_in_batch"):
            make_trainer(folder, "sp_auto", 2)


def test_an_overridden_method_that_the_library_has_dropped_is_an_error(ranks, tmp_path):
    ranks(2, without_a_method, tmp_path)


class Contrastive(Trainer):
    """Scores each row against the rows of all devices, counting them in every way that a subclass might."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        across = sp_train.data_parallel_group() if sharding_of(model) else dist.group.WORLD
        rows = model(input_ids=inputs["input_ids"][:, :4]).logits.mean(1)
        by_torch = [torch.empty_like(rows) for _ in range(dist.get_world_size(across))]
        dist.all_gather(by_torch, rows.detach(), across)
        everyones = torch.cat(by_torch) + gather(rows.detach()) + self.accelerator.gather(rows.detach())
        own = torch.arange(len(rows)) + len(rows) * self.args.process_index
        with self.accelerator.split_between_processes([1, 2, 3, 4]) as share:
            scale = sum(share) * len(gather_object([None])) * self.args.world_size
        one = torch.ones(())
        scale *= (reduce({"n": [one]}, "sum")["n"][0] + reduce(one, "mean") + self.accelerator.reduce(one.long())) / 3
        return torch.nn.functional.cross_entropy(rows @ everyones.T / 40, own) * scale / 20


@pytest.mark.parametrize("world", [2, 4])
def test_a_loss_that_counts_and_gathers_sees_groups(ranks, tmp_path, world):
    compare(ranks, tmp_path, world, 2, kind=Contrastive, max_steps=2, learning_rate=2.0)


def drawing_collator(rows):
    random.random(), np.random.rand(), torch.rand(())
    return collate(rows)


class Drawing(Trainer):
    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs) * (random.random() + np.random.rand() + torch.rand(())) / 2


@pytest.mark.parametrize("world", [2, pytest.param(4, marks=slow)])
def test_a_loss_that_draws_after_a_collator_that_draws(ranks, tmp_path, world):
    compare(ranks, tmp_path, world, 2, kind=Drawing, collator=drawing_collator, max_steps=3)


def writers(folder):
    trainer = make_trainer(folder, "sp_auto", 2, max_steps=1, save_strategy="steps", log_on_each_node=False)
    args, note = trainer.args, folder / "prepared"
    trainer.train()
    with args.main_process_first():
        found = note.exists()
        if not found:
            time.sleep(0.1)
            note.touch()
    plain = Trainer(build(CONFIG), args)
    counts = args.world_size, args.process_index, plain.args.world_size, plain.accelerator.gather(torch.ones(1)).numel()
    return counts, {args.should_save, args.should_log, trainer.state.is_world_process_zero, not found}


def test_one_rank_writes_and_another_trainer_of_the_same_arguments_counts_ranks(ranks, tmp_path):
    assert ranks(2, writers, tmp_path) == [((1, 0, 2, 2), {True}), ((1, 0, 2, 2), {False})]
    checkpoint = tmp_path / "checkpoint-1"
    assert sorted(path.name for path in checkpoint.glob("rng_state*")) == ["rng_state_0.pth", "rng_state_1.pth"]
    saved = torch.load(checkpoint / "training_args.bin", weights_only=False)
    assert type(saved) is TrainingArguments


@slow
def test_bf16_is_as_close_to_fp32_as_the_plain_run_is(ranks, tmp_path):
    options = {"deepspeed": zero(2, bf16={"enabled": True}), "bf16": True, "max_steps": 3, "learning_rate": 0.2}
    exact = ranks(1, train, tmp_path, "eager", None, max_steps=3, learning_rate=0.2)[0]["weights"]
    plain = ranks(1, train, tmp_path, "sdpa", None, **options)[0]["weights"]
    sharded = ranks(2, train, tmp_path, "sp_ring", 2, **options, **checkpointing(False))[0]["weights"]

    def distance(weights):
        return torch.stack([(weights[name] - exact[name]).norm() for name in exact]).norm()

    assert distance(sharded) <= 2 * distance(plain) < distance(START) / 2


@slow
@pytest.mark.parametrize(("stage", "data"), [(2, Streamed(14)), (3, None)], ids=["iterable", "map-style"])
def test_resuming_mid_epoch_and_loading_in_plain_transformers(ranks, tmp_path, stage, data):
    options = {"deepspeed": zero(stage), "data": data, "max_steps": 3 if data else 6}
    unbroken = ranks(4, train, tmp_path, "sp_auto", 2, save_strategy="steps", save_steps=1, **options)[0]
    resumed = ranks(4, train, tmp_path, "sp_auto", 2, resume=str(tmp_path / "checkpoint-1"), **options)[0]
    assert_same_training(resumed["weights"], unbroken["weights"], START)

    saved = AutoModelForCausalLM.from_pretrained(tmp_path / f"checkpoint-{options['max_steps']}")
    assert saved.config._attn_implementation == "sdpa"
    assert_exact(whole_weights(saved), unbroken["weights"])


def evaluate(folder, attention, size, data, **options):
    trainer = make_trainer(folder, attention, size, **options)
    made = []
    trainer.model.register_forward_hook(lambda module, args, outputs: made.append(outputs.logits is not None))
    loss = trainer.evaluate(data)["eval_loss"]
    assert any(made) == (size is None)
    return loss, trainer.predict(data)


@pytest.mark.parametrize(
    ("world", "data", "options"),
    [
        pytest.param(2, samples(7), {"deepspeed": zero(3)}, marks=slow),
        (4, samples(7), {}),
        pytest.param(4, Streamed(9), {}, marks=slow),
    ],
    ids=["zero-3", "two groups", "iterable"],
)
def test_evaluate_and_predict_count_each_sample_once(ranks, tmp_path, world, data, options):
    plain_loss, plain = ranks(world // 2, evaluate, tmp_path, "eager", None, data)[0]
    real = collate(list(data))["attention_mask"].bool().numpy()
    for loss, sharded in ranks(world, evaluate, tmp_path, "sp_auto", 2, data, **options):
        assert loss == pytest.approx(plain_loss, rel=1e-5)
        np.testing.assert_array_equal(sharded.label_ids, collate(list(data))["labels"])
        np.testing.assert_allclose(sharded.predictions[real], plain.predictions[real], atol=1e-5)


def left_padded(rows, mask_first_label):
    batch = collate([{"input_ids": row["input_ids"], "labels": row["input_ids"]} for row in rows])
    batch = {key: value.flip(1) for key, value in batch.items()}
    if mask_first_label:
        batch["labels"][batch["attention_mask"].cumsum(1) == 1] = -100
    return batch


def test_labels_predicted_from_padding_are_not_counted(ranks, tmp_path):
    plain = {"collator": partial(left_padded, mask_first_label=True)}
    compare(ranks, tmp_path, 2, 2, collator=partial(left_padded, mask_first_label=False), plain_options=plain)


class Augmented(torch.utils.data.Dataset):
    def __init__(self, fails_at=None):
        self.reads, self.fails_at = 0, fails_at

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.reads += 1
        if index == self.fails_at:
            raise OSError("clip.mp4 is truncated")
        ids = torch.from_numpy(np.random.default_rng().integers(3, 90, 12))  # unseeded: no two ranks would agree
        return {"input_ids": ids, "labels": ids}


def reads(folder):
    data = Augmented()
    make_trainer(folder, "sp_auto", 2, data).train()
    return data.reads


def test_one_rank_reads_for_its_group(ranks, tmp_path):
    assert ranks(4, reads, tmp_path) == [4, 0, 4, 0]


def failing_loader(folder):
    with pytest.raises(sp_train.SequenceParallelError, match=r"loader failed on rank 0.*clip\.mp4"):
        make_trainer(folder, "sp_auto", 2, Augmented(fails_at=5)).train()


def test_a_loader_error_reaches_the_whole_group(ranks, tmp_path):
    ranks(2, failing_loader, tmp_path)


@slow
def test_a_model_with_another_attention_name_trains_as_if_sp_train_were_off(ranks, tmp_path):
    options = {"deepspeed": zero(2, train_batch_size=4)}
    off, on = (ranks(2, train, tmp_path, "sdpa", size, **options)[0] for size in (None, 2))
    assert on["schedule"] == off["schedule"]
    assert on["losses"] == off["losses"]
