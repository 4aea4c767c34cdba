"""Inputs that place tokens keep their precision under the engines that cast. tests/simulated has whole runs."""

import pytest
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForImageTextToText

import sp_train
from sp_train.trainers.precision import placing_inputs
from tests.support.processors import save_tiny_model

INPUTS = {
    "second_per_grid_ts": torch.tensor([2.002]),
    "position_ids": torch.arange(300.0).expand(3, 1, 300) / 7,
    "pixel_values_videos": torch.ones(4, 6),
    "inputs_embeds": torch.ones(1, 300, 8),
    "a_users_features": torch.ones(1, 2),
    "advantages": torch.ones(2),
}


class Arrived(Exception):
    pass


def under_fsdp2(folder):
    def stop(module, args, kwargs):
        raise Arrived(kwargs)

    sp_train.enable()
    model = sp_train.parallelize(AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="sp_auto"))
    assert placing_inputs(model, INPUTS).keys() == {"second_per_grid_ts", "position_ids"}
    fully_shard(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16)).register_forward_pre_hook(stop, with_kwargs=True)
    with pytest.raises(Arrived) as arrived:
        model(**INPUTS)
    return [name for name, value in arrived.value.args[0].items() if value.dtype == torch.float32]


def test_fsdp2_casts_content_and_not_times_or_positions(ranks, tmp_path):
    for kept in ranks(2, under_fsdp2, save_tiny_model("qwen2_5_vl", tmp_path)):
        assert kept == ["second_per_grid_ts", "position_ids"]
