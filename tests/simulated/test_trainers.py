"""The stock Trainer and TRL on the simulated device, against a plain run in one process on the CPU."""

import pytest
import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import sp_train
from tests.support.parity import build, text_config
from tests.support.training import arguments, assert_same_training, collate, fresh_engines, samples, whole_weights, zero
from tests.trainers import trl_runs
from tests.trainers.trl_runs import text

pytestmark = pytest.mark.simulated
CONFIG = text_config(tie_word_embeddings=True)
START = whole_weights(build(CONFIG))
FSDP2 = {"fsdp": True, "fsdp_config": {"version": 2}}


def on_host(weights):
    return {name: weight.cpu() for name, weight in weights.items()}


def train(folder, size, resume=None, **options):
    fresh_engines()
    if size:
        sp_train.enable(size=size, tile_tokens=4)
    options |= {"use_cpu": not size, "gradient_accumulation_steps": 2, "max_steps": 2}
    options["per_device_train_batch_size"] = 2 // (torch.distributed.get_world_size() // size if size else 1)
    args = TrainingArguments(**arguments(folder, train_sampling_strategy="sequential", **options))
    model = AutoModelForCausalLM.from_pretrained(folder / "start", attn_implementation="sp_auto" if size else "eager")
    trainer = Trainer(model, args, collate, samples(8))
    trainer.train(resume)
    assert args.device.type == ("npu" if size else "cpu") and trainer.is_fsdp_enabled == ("fsdp" in options)
    trainer.save_model(folder / "saved")
    return on_host(whole_weights(trainer.model))


@pytest.fixture
def plain(tmp_path):
    build(CONFIG).save_pretrained(tmp_path / "start")
    return train(tmp_path, None)


@pytest.mark.parametrize(
    ("world", "options"),
    [
        (2, {}),
        (2, {"deepspeed": zero(3), "gradient_checkpointing": True}),
        (4, FSDP2 | {"gradient_checkpointing": True}),
    ],
    ids=["ddp", "zero-3", "fsdp2 on two groups"],
)
def test_the_trainer(on_device, tmp_path, plain, world, options):
    for weights in on_device(world, train, tmp_path, 2, **options):
        assert_same_training(weights, plain, START)


def test_fsdp2_resumes_and_saves_a_plain_model(on_device, tmp_path):
    adam = {"optim": "adamw_torch", "adam_epsilon": 1e-2, "learning_rate": 0.05}
    build(CONFIG).save_pretrained(tmp_path / "start")
    plain = train(tmp_path, None, **adam)
    on_device(2, train, tmp_path, 2, save_strategy="steps", save_steps=1, **adam, **FSDP2)
    on_device(2, train, tmp_path, 2, str(tmp_path / "checkpoint-1"), **adam, **FSDP2)
    assert_same_training(whole_weights(AutoModelForCausalLM.from_pretrained(tmp_path / "saved")), plain, START)


@pytest.mark.parametrize("options", [{"deepspeed": zero(2, bf16={"enabled": True})}, FSDP2], ids=["zero-2", "fsdp2"])
def test_bf16_tracks_fp32(on_device, tmp_path, plain, options):
    def distance(weights):
        return torch.stack([(weights[name] - plain[name]).norm() for name in plain]).norm()

    assert distance(on_device(2, train, tmp_path, 2, bf16=True, **options)[0]) < distance(START) / 5


def odd_ids(completion_ids, **_):
    return [sum(ids) % 17 / 17 for ids in completion_ids]


def train_with_trl(size, folder, kind):
    import datasets

    attention, rows, extra, options = trl_runs.start(size), range(4), [], {"max_steps": 2, "use_cpu": size is None}
    if kind == "DPO":
        data = [{"prompt": text(i, 3), "chosen": text(i + 3, 2), "rejected": text(i + 5, 4)} for i in rows]
    elif kind == "GRPO":
        data, extra = [{"prompt": text(i, 3)} for i in rows], [odd_ids]
        options |= {"num_generations": 2, "max_completion_length": 4}
    else:
        data = [{"text": text(i, 3 + i)} for i in rows]
    trainer = trl_runs.trl_class(f"trl.{kind}Trainer")(
        trl_runs.load(folder, "policy", attention),
        *extra,
        args=trl_runs.config(f"trl.{kind}Config", folder, **options),
        train_dataset=datasets.Dataset.from_list(data),
    )
    run = trl_runs.train(trainer)
    return run | {key: on_host(run[key]) for key in ("start", "weights")}


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_trl(on_device, tmp_path, kind):
    trl_runs.save_models(tmp_path)
    plain = train_with_trl(None, tmp_path, kind)
    for run in on_device(2, train_with_trl, 2, tmp_path, kind):
        trl_runs.assert_same_run(run, plain)


def test_grpo(on_device, tmp_path):
    """The device draws other tokens than the CPU, so the plain run is on one rank of the device."""
    trl_runs.save_models(tmp_path)
    (plain,) = on_device(1, train_with_trl, 0, tmp_path, "GRPO")
    for run in on_device(2, train_with_trl, 2, tmp_path, "GRPO"):
        trl_runs.assert_same_run(run, plain)
