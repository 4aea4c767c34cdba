"""Types outside the tested table that are built of known mechanisms pass the check, and share prefixes."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import sp_train
from sp_train.models.parts import find_parts
from sp_train.verify.verdict import checked_adapter


def adapter_of(model_type):
    sp_train.enable()
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type))
    return checked_adapter(find_parts(model))


@pytest.mark.slow
def test_an_indexer_whose_shrunken_copy_has_tied_scores(ranks):
    (adapter,) = ranks(1, adapter_of, "hy_v4")
    assert adapter.lean and adapter.packing and adapter.shares_prefixes
