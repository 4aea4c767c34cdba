"""Loss and gradients of each vision-language family, against the unpatched model in one process."""

import pytest
import torch

from tests.support.parity import STRATEGIES, assert_exact, gradients, plain_loss
from tests.vision.families import CONFIGS, vision_cases, vision_pair


def every_case(family, strategies, **settings):
    model, plain = vision_pair(family, kernel="torch_cpu", **settings)  # a fused kernel, whatever the mask
    for name, (batch, samples) in vision_cases(family).items():
        wanted = plain_loss(plain, samples)
        wanted.backward()
        for attention in strategies:
            model.set_attn_implementation({"text_config": attention})
            loss = model(**batch).loss
            torch.testing.assert_close(loss, wanted, rtol=1e-5, atol=0)
            loss.backward()
            assert_exact(gradients(model, averaged=True), gradients(plain), f"{attention}, {name}:")
            model.zero_grad()
        plain.zero_grad()


@pytest.mark.parametrize("family", CONFIGS)
def test_images_and_video_padded_and_packed(ranks, family):
    ranks(2, every_case, family, STRATEGIES)


@pytest.mark.parametrize(("family", "attention"), [("qwen3_vl", "sp_ring"), ("gemma3", "sp_allgather")])
def test_four_ranks_in_two_dimensions(ranks, family, attention):
    ranks(4, every_case, family, [attention], head_degree=2)
