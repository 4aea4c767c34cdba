"""`micro_batch_tokens`: the same steps, in fewer and more even micro-batches."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM

from sp_train.finetune.regrouping import Regrouping
from sp_train.layout.placement import Layout, place
from tests.finetune.jobs import report_micro_batches, stop_after, succeed
from tests.finetune.lesson import SGD, STEPS, assert_same_updates, batches_of, logged, parameters, plain_sgd
from tests.support.processors import save_tiny_model


def test_it_trains_as_the_plain_order_does(lesson, output, tmp_path):
    report = tmp_path / "micro-batches"
    words = [lesson.recipe, "--output", output, "--micro-batch-tokens", 150]
    succeed(2, *words, hooks=[partial(report_micro_batches, report)])
    lesson.check(output)
    micro_batches = [json.loads(line) for line in report.read_text().splitlines()]
    assert max(map(sum, micro_batches)) <= 150 and sum(map(sum, micro_batches)) == lesson.plain["tokens"]
    assert len(micro_batches) <= 2 * STEPS


@pytest.mark.slow
def test_a_routers_loss_and_longrope_go_by_the_sample_and_not_by_its_neighbours(lesson, output, tmp_path):
    base = save_tiny_model("qwen3_moe", tmp_path / "model")
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [9.0] * 8}
    fields = {"rope_parameters": rope | {"original_max_position_embeddings": 45, "factor": 2.0}}
    fields |= {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    AutoConfig.from_pretrained(base, **fields).save_pretrained(base)
    command = ["--model", base, "--data", lesson.data, "--output", output, "--gradient-accumulation-steps", 11, *SGD]
    succeed(2, *command, "--micro-batch-tokens", 300)

    def each_alone(model, samples):
        counts = [(sample["labels"] != -100).sum() for sample in samples]
        losses = [model(**sample).loss for sample in samples]
        return sum(count * loss for count, loss in zip(counts, losses, strict=True)) / sum(counts)

    model, samples = AutoModelForCausalLM.from_pretrained(base), batches_of(lesson.data, base, rows=1)
    assert samples[0]["input_ids"].numel() < 45 < samples[-1]["input_ids"].numel()
    start = parameters(model)
    assert logged(output) == pytest.approx(plain_sgd(model, [samples], each_alone), rel=1e-5)
    assert_same_updates(parameters(AutoModelForCausalLM.from_pretrained(output)), parameters(model), start)


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["zero3", "zero3-offload"])
def test_it_goes_on_under_another_budget_on_two_groups(lesson, output, stage):
    command = [lesson.recipe, "--output", output, "--deepspeed", stage]
    stop_after(1, 2, *command, "--micro-batch-tokens", 120, midway=True)
    succeed(2, *command, "--micro-batch-tokens", 999, "--size", 1)
    lesson.check(output)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 150), min_size=1, max_size=24), st.integers(1, 5))
def test_every_sample_runs_once_within_the_budget(lengths, groups):
    micro_batches = Regrouping(lengths, 100, groups, lambda length: length**2)(list(range(len(lengths))))
    assert sorted(sample for own in micro_batches for sample in own) == list(range(len(lengths)))
    assert all(len(own) < 2 or sum(lengths[sample] for sample in own) <= 100 for own in micro_batches)
    assert len(micro_batches) % groups == 0 and len(micro_batches) < len(lengths) + groups
    least = sum(min(length, 100) for length in lengths) / 100
    assert len(micro_batches) < 2 * least + groups + 1


def test_groups_get_micro_batches_of_equal_cost():
    lengths = [8, 4, 4, 4, 4, 5, 5, 1]
    micro_batches = Regrouping(lengths, 20, 2, lambda length: length**2)(list(range(8)))
    assert [sum(lengths[sample] ** 2 for sample in own) for own in micro_batches] == [83, 96]


def busiest_over_mean(seed, groups, budget):
    """Counts the FLOPs of 32 ranks in a step of Qwen3-8B on 32 log-normal samples: median 15K, sigma 1.2, at most 128K.

    Each round adds its busiest rank's. A group has 8 ranks to a shard of the tokens. Also returns the rounds.
    """
    lengths = np.random.default_rng(seed).lognormal(np.log(15_000), 1.2, 32).clip(2, 131_072).astype(int).tolist()
    per_token, per_pair, layout = 6 * 7.6e9, 12 * 36 * 4096, Layout(8, 4 // groups)
    regrouping = Regrouping(lengths, budget, groups, lambda length: per_token * length + per_pair * length**2 / 2)
    micro_batches = regrouping(list(range(32))) if budget else [[sample] for sample in range(32)]

    def flops_of_ranks(samples):
        keys = torch.cat([torch.zeros(0), *(torch.arange(1, lengths[sample] + 1) for sample in samples)]).double()
        placement = place(keys, layout)
        attention = torch.stack([keys[shard].sum() / 8 for shard in placement.shards(layout)]).repeat_interleave(8)
        return per_token * torch.tensor(placement.counts) + per_pair * attention

    rounds = torch.stack([flops_of_ranks(samples) for samples in micro_batches]).view(-1, 32)
    return float(rounds.amax(1).sum() / rounds.mean(1).sum()), len(rounds)


@pytest.mark.parametrize("seed", range(3))
def test_one_group_under_a_budget_leaves_no_rank_idle(seed):
    imbalance, rounds = busiest_over_mean(seed, groups=1, budget=131_072)
    assert imbalance <= 1.1 and rounds <= 10
    assert busiest_over_mean(seed, groups=4, budget=131_072)[0] < busiest_over_mean(seed, groups=4, budget=None)[0]
