"""Loss and gradients of each multimodal family, against the unpatched model in one process."""

import pytest
import torch
from transformers import AutoConfig

from sp_train.models.families.tested import tested_adapter as adapter_of
from sp_train.models.families.vision import VISION_FAMILIES
from tests.media.families import (
    CONFIGS,
    DELTA_NET,
    HEARING_FAMILIES,
    MOE,
    SHARED,
    audio,
    audio_cases,
    image,
    sample,
    vision_cases,
    vision_config,
    vision_pair,
)
from tests.media.tiers import daily
from tests.support.parity import STRATEGIES, TINY, assert_exact, check_cases, gradients, plain_loss, rotating


def every_case(family, strategies, cases=vision_cases, **settings):
    model, plain = vision_pair(family, kernel="torch_cpu", **settings)  # a fused kernel, whatever the mask
    for name, (batch, samples) in cases(family).items():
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


@pytest.mark.parametrize("family", daily(CONFIGS, "qwen3_vl", "gemma3", "gemma4"))
def test_images_and_video_padded_and_packed(ranks, family):
    turn = list(CONFIGS).index(family) % len(STRATEGIES)
    ranks(2, every_case, family, list(STRATEGIES)[turn : turn + 1])


@pytest.mark.parametrize(
    ("family", "attention"),
    daily(rotating(HEARING_FAMILIES), ("gemma4", "sp_ulysses"), ("qwen3_omni_moe_thinker", "sp_ulysses")),
)
def test_audio_padded_and_packed(ranks, family, attention):
    ranks(2, every_case, family, [attention], audio_cases)


def packed_cases(family):
    heard = {"packed audio": audio_cases(family)["packed"]} if family in HEARING_FAMILIES else {}
    return {"packed": vision_cases(family)["packed"]} | heard


@pytest.mark.parametrize("family", daily([*HEARING_FAMILIES, "muse_glimmer"], "qwen2_5_omni_thinker", "muse_glimmer"))
def test_three_ranks_on_every_strategy(ranks, family):
    ranks(3, every_case, family, STRATEGIES, packed_cases)


@pytest.mark.parametrize(("family", "attention"), [("qwen3_vl", "sp_ring"), ("gemma3", "sp_allgather")])
@pytest.mark.slow
def test_four_ranks_in_two_dimensions(ranks, family, attention):
    ranks(4, every_case, family, [attention], head_degree=2)


def test_every_family_in_the_table_is_tested_and_divides_its_tower():
    assert CONFIGS.keys() == VISION_FAMILIES.keys()
    assert all(adapter_of(vision_config(family)).media for family in CONFIGS)


def llava_around(model_type, **text):
    return AutoConfig.for_model("llava", **CONFIGS["llava"] | {"text_config": TINY | text | {"model_type": model_type}})


def around_a_hybrid():
    pair = vision_pair("llava", config=llava_around("qwen3_next", **DELTA_NET | MOE | SHARED))
    check_cases(*pair, {"packed": vision_cases("llava")["packed"]})


@pytest.mark.slow
def test_a_wrapper_is_only_as_tested_as_its_language_model(ranks):
    assert adapter_of(llava_around("recurrent_gemma")) is None
    ranks(2, around_a_hybrid)


def in_bfloat16():
    for family in CONFIGS:
        model, plain = vision_pair(family, prepare=lambda model: model.bfloat16())
        heard = [audio(30)] * (family in HEARING_FAMILIES)
        batch = sample(family, 2, image(), *heard, 6)  # fp32 pixels, as the host keeps them, and a rank with none
        with torch.no_grad():
            torch.testing.assert_close(model(**batch).loss, plain(**batch).loss, rtol=2**-7, atol=0)


def test_bfloat16_weights_with_fp32_pixels(ranks):
    ranks(2, in_bfloat16)
