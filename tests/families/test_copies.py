"""The private names of transformers and DeepSpeed that the check relies on. See test_engines.py for `zero.Init`."""

import random

import numpy as np
import torch
from transformers import GraniteForCausalLM, LlavaConfig, LlavaForConditionalGeneration
from transformers.integrations.deepspeed import HfDeepSpeedConfig, is_deepspeed_zero3_enabled

import sp_train
from sp_train.compat.copies import apart_from_the_job, from_config, switch_strategy
from sp_train.compat.transformers import attention_name
from sp_train.models.parts import find_parts
from sp_train.verify.admission import adapter_for
from tests.support.parity import text_config


def strategies():
    sp_train.enable()
    with torch.device("meta"):
        model = from_config(LlavaForConditionalGeneration, LlavaConfig(text_config=text_config()), "sp_ring")
    switch_strategy(sp_train.parallelize(model), "sp_ulysses")
    return attention_name(model.config.text_config), attention_name(model.config.vision_config)


def test_a_new_strategy_leaves_the_towers_local(ranks):
    assert ranks(2, strategies) == [("sp_ulysses", "sdpa")] * 2


def test_copies_are_built_whole_and_draw_on_no_generator_of_the_job():
    def draws():
        return torch.rand(1).item(), random.random(), np.random.rand()

    loading = HfDeepSpeedConfig({"zero_optimization": {"stage": 3}})
    try:
        with apart_from_the_job():
            assert not is_deepspeed_zero3_enabled()
            inside = draws()
        assert is_deepspeed_zero3_enabled()
    finally:
        del loading
    assert draws() == inside


def test_the_check_needs_no_process_group():
    sp_train.enable()
    try:
        with torch.device("meta"):
            model = from_config(GraniteForCausalLM, text_config("granite"), "sp_auto", torch.bfloat16)
        assert model.dtype == torch.bfloat16
        assert adapter_for(find_parts(model)).lean
    finally:
        sp_train.disable()
