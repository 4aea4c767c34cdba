"""Which hybrids share prefixes: those in the tested table, and others once they have passed the check."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import sp_train
from sp_train.models.parts import find_parts
from sp_train.models.step.prefixes import why_model_cannot_share
from sp_train.verify.verdict import checked_adapter
from tests.hybrids.models import config_of
from tests.support.parity import build


def adapter_of(model_type):
    sp_train.enable()
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type))
    return checked_adapter(find_parts(model))


def test_an_unsharded_model_says_why_it_cannot_share():
    model = build(config_of("qwen3_5_text"))
    assert why_model_cannot_share(model) is None
    model.config.attention_dropout = 0.1
    assert why_model_cannot_share(model) == "dropout is on" and why_model_cannot_share(model.eval()) is None


@pytest.mark.slow
def test_an_indexer_whose_shrunken_copy_has_tied_scores(ranks):
    (adapter,) = ranks(1, adapter_of, "hy_v4")
    assert adapter.lean and adapter.packing and adapter.shares_prefixes
