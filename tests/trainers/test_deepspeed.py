"""`train_batch_size` counts distinct samples, in whatever order a script imports, enables, loads and initializes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from transformers.integrations.deepspeed import HfDeepSpeedConfig

import sp_train
from tests.support.parity import assert_exact, build, text_config
from tests.support.ranks import free_port
from tests.support.training import collate, fresh_engines, samples, whole_weights, zero

RATE = 0.5


def settings(total, stage=0, **more):
    """One row a micro-batch. The engine is left to work out the accumulation."""
    config = zero(stage, train_batch_size=total, train_micro_batch_size_per_gpu=1, gradient_clipping=0.0)
    del config["gradient_accumulation_steps"]
    return config | more


def engine_of(model, config, initialize=None, **more):
    import deepspeed

    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    return (initialize or deepspeed.initialize)(model=model, optimizer=optimizer, config=config, **more)[0]


def step(engine, rows):
    for index in sp_train.group_sampler(rows, shuffle=False):
        engine.backward(engine(**collate([rows[index]])).loss)
        engine.step()


def in_order(folder, order, total):
    from deepspeed import initialize

    fresh_engines()
    plain, rows = build(text_config()), samples(total)
    sp_train.enable(size=2)
    if order == "initialize is bound before enable":
        engine = engine_of(sp_train.parallelize(build(text_config(), "sp_auto")), settings(total), initialize)
    elif order == "parallelize comes after initialize":
        engine = sp_train.parallelize(engine_of(build(text_config(), "sp_auto"), settings(total, 3)))
    elif order == "ZeRO-3 partitions the weights as they load":
        loading = HfDeepSpeedConfig(settings(total, 3))
        model = type(plain).from_pretrained(folder / "start", attn_implementation="sp_auto").train()
        engine = engine_of(sp_train.parallelize(model), loading.config)
    else:
        engine = engine_of(build(text_config(), "sp_auto"), folder / "zero.json")
    step(engine, rows)

    (sum(plain(**collate([row])).loss for row in rows) / total).backward()
    torch.optim.SGD(plain.parameters(), lr=RATE).step()
    assert engine.global_steps == 1
    assert_exact(whole_weights(engine.module), whole_weights(plain))


@pytest.mark.parametrize(
    ("order", "world", "total"),
    [
        ("initialize is bound before enable", 2, 3),  # which no plain run on two ranks could have
        ("initialize is bound before enable", 4, 4),
        ("parallelize comes after initialize", 2, 2),
        pytest.param("parallelize comes after initialize", 4, 4, marks=pytest.mark.slow),
        ("ZeRO-3 partitions the weights as they load", 2, 1),
        ("the config is a Path, in UTF-16", 2, 2),
    ],
)
def test_a_step_takes_train_batch_size_samples(ranks, tmp_path, order, world, total):
    build(text_config()).save_pretrained(tmp_path / "start")
    (tmp_path / "zero.json").write_text(json.dumps(settings(total)), encoding="utf-16")
    ranks(world, in_order, tmp_path, order, total)


def refusals():
    def refused(message):
        return pytest.raises(sp_train.SequenceParallelError, match=message)

    fresh_engines()
    early = engine_of(build(text_config(), "sdpa"), settings(2))
    sp_train.enable(size=2)
    early.module.set_attn_implementation("sp_auto")
    with refused("built before its model was sequence-parallel"):
        step(sp_train.parallelize(early), samples(2))

    with refused("train_batch_size=3 counts groups, but LlamaForCausalLM is not"):
        engine_of(build(text_config()), settings(3))
    with refused("Leave training_data out"):
        engine_of(build(text_config(), "sp_auto"), settings(2), training_data=samples(2))
    with refused("nothing says whether the ranks of a group share those of Linear"):
        engine_of(nn.Linear(2, 2), settings(2))
    assert engine_of(build(text_config()), settings(2)).gradient_accumulation_steps() == 1


def test_an_order_that_cannot_work_raises(ranks):
    ranks(2, refusals)


ALONE = """
import sys
sys.modules["transformers"] = None
import torch, sp_train
sp_train.enable(size=2)
assert "deepspeed" not in sys.modules
import deepspeed
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
config = {"train_batch_size": 4, "train_micro_batch_size_per_gpu": 1, "sp_train": {"size": 2}}
engine, *_ = deepspeed.initialize(model=torch.nn.Linear(2, 2), config=config)
assert engine.gradient_accumulation_steps() == 4
"""


@pytest.mark.slow
def test_deepspeed_imported_last_and_without_transformers():
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    environments = [os.environ | job | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"]
    root = Path(__file__).parents[2]
    processes = [subprocess.Popen([sys.executable, "-c", ALONE], env=each, cwd=root) for each in environments]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
