"""The other ways to hand a model its images and positions, and the ways to get that wrong."""

import peft
import pytest
import torch
import torch.distributed as dist
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText

import sp_train
from sp_train.batch.unpadded import unpad
from sp_train.models.media.positions import multimodal_positions
from sp_train.models.sharding import sharding_of
from tests.media.families import (
    CONFIGS,
    IMAGE,
    image,
    packed,
    padded,
    sample,
    video,
    vision_cases,
    vision_config,
    vision_pair,
)
from tests.media.tiers import daily
from tests.support.parity import assert_exact, assert_same_step, build, check_cases, plain_loss
from tests.support.processors import VISION_FAMILIES, tiny_config, tiny_processor


def same_step(model, plain, make, what=""):
    """`make(model)` gives each model its batch."""
    assert_same_step(model(**make(model)).loss, model, plain(**make(plain)).loss, plain, what)


def from_processors():
    generator = torch.Generator().manual_seed(0)

    def conversation(*sizes):
        noise = [torch.randint(256, (*size, 3), dtype=torch.uint8, generator=generator) for size in sizes]
        pictures = [{"type": "image", "image": Image.fromarray(pixels.numpy())} for pixels in noise]
        return [{"role": "user", "content": [*pictures, {"type": "text", "text": "What is it?"}]}]

    for family in VISION_FAMILIES:
        processor = tiny_processor(family)
        batch = processor.apply_chat_template(
            [conversation((20, 30), (16, 16)), conversation((40, 12))],
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs={"padding": True, "padding_side": "right"},
        )
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        model, plain = vision_pair(family, config=tiny_config(family, processor))
        assert_same_step(model(**batch).loss, model, plain(**batch).loss, plain, family)


@pytest.mark.slow
def test_batches_as_the_processors_make_them(ranks):
    ranks(2, from_processors)


def precomputed(family):
    model, plain = vision_pair(family)
    batch = padded([sample(family, 2, image(2, 1), 3, video(2), 1), sample(family, 1, image(), 4, seed=1)], "right")
    rest = {key: value for key, value in batch.items() if not key.startswith("pixel_")}

    def with_features(model):
        extra = [batch[key] for key in ("image_grid_thw", "pixel_attention_mask", "image_sizes") if key in batch]
        features = {"image": model.model.get_image_features(batch["pixel_values"], *extra, return_dict=True)}
        if "pixel_values_videos" in batch:
            extra = [batch[key] for key in ("video_grid_thw",) if key in batch]
            features["video"] = model.model.get_video_features(batch["pixel_values_videos"], *extra, return_dict=True)
        return rest | {"mm_encoder_outputs": features}

    def with_embeddings(model):
        return batch | {"input_ids": None, "inputs_embeds": model.get_input_embeddings()(batch["input_ids"])}

    same_step(model, plain, with_embeddings, "inputs_embeds")
    same_step(model, plain, with_features, "mm_encoder_outputs")


@pytest.mark.parametrize("family", daily(["qwen3_vl", "smolvlm", "gemma3", "llava_onevision"], "qwen3_vl"))
def test_features_or_embeddings_that_the_caller_made(ranks, family):
    ranks(2, precomputed, family)


def fewer_tokens_than_ranks():
    model, plain = vision_pair("qwen3_vl")
    batch = sample("qwen3_vl", image(), 2)  # the filler's slot is the image's

    def with_embeddings(model):
        return batch | {"input_ids": None, "inputs_embeds": model.get_input_embeddings()(batch["input_ids"])}

    same_step(model, plain, with_embeddings)
    same_step(model, plain, lambda _: batch)


@pytest.mark.slow
def test_fewer_tokens_than_ranks(ranks):
    ranks(4, fewer_tokens_than_ranks)


def whole_outputs():
    model, plain = vision_pair("qwen3_vl", prepare=lambda model: model.requires_grad_(False))
    batch = sample("qwen3_vl", 2, image(2, 2), 3)
    del batch["labels"]
    pixels = batch["pixel_values"].requires_grad_()
    got, wanted = model(**batch, output_hidden_states=True), plain(**batch, output_hidden_states=True)
    torch.testing.assert_close((got.logits, got.hidden_states), (wanted.logits, wanted.hidden_states))
    assert got.image_outputs is None

    (gradient,), (expected,) = (torch.autograd.grad(out.logits.square().sum(), pixels) for out in (got, wanted))
    dist.all_reduce(gradient)
    assert_exact({"pixels": gradient / dist.get_world_size()}, {"pixels": expected})


def test_whole_outputs_and_the_gradient_of_pixels(ranks):
    ranks(2, whole_outputs)


def given_positions():
    model, plain = vision_pair("qwen2_5_vl")
    batch = sample("qwen2_5_vl", 2, image(2, 3), 1, video(3), 3)
    counted = torch.arange(batch["input_ids"].shape[1])[None]
    assert_same_step(model(**batch, position_ids=counted).loss, model, plain(**batch).loss, plain, "2D")
    axes = torch.stack([counted, counted * 2, counted * 5])
    same_step(model, plain, lambda _: batch | {"position_ids": axes}, "3D")
    same_step(model, plain, lambda _: batch | {"position_ids": torch.cat([counted[None], axes])}, "text and 3D")
    same_step(model, plain, lambda _: batch | {"mm_token_type_ids": None}, "no token types")


def test_two_dimensional_positions_mark_borders_and_three_dimensional_ones_are_used(ranks):
    ranks(2, given_positions)


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "glm4v"])
def test_positions_and_deltas_are_the_models_own(family):
    backbone = build(vision_config(family), auto=AutoModelForImageTextToText).model
    batch, _ = vision_cases(family)["left padding"]
    positions = multimodal_positions(backbone, batch, unpad(batch))
    torch.testing.assert_close((positions, backbone.rope_deltas), backbone.get_rope_index(**batch))


def options():
    model, plain = vision_pair("llava")
    choice = {"vision_feature_layer": -1, "vision_feature_select_strategy": "full"}
    batch = sample("llava", 2, image(), 3)
    batch["input_ids"][0, 2] = IMAGE  # for the class token
    same_step(model, plain, lambda _: batch | choice, "feature choice")

    tower = CONFIGS["llava"]["vision_config"] | {"model_type": "pixtral", "head_dim": 8}
    config = AutoConfig.for_model("llava", **CONFIGS["llava"] | choice | {"vision_config": tower})
    model, plain = vision_pair("llava", config=config)
    batch = sample("llava", 2, image(1, 3), 3) | {"image_sizes": torch.tensor([[8, 8], [4, 8], [8, 6]])}
    batch["input_ids"][0, 3:15] = 7  # 48 tokens less 12
    same_step(model, plain, lambda _: batch, "images of their own sizes")

    model, plain = vision_pair("gemma3")
    same_step(model, plain, lambda _: sample("gemma3", 2, image(1, 2), 3) | {"token_type_ids": None}, "causal images")

    model, plain = vision_pair("idefics3")
    text, padding = sample("idefics3", 6), torch.zeros(1, 2, 3, 8, 8)
    assert_same_step(model(**text, pixel_values=padding).loss, model, plain(**text).loss, plain, "no real tile")

    model, plain = vision_pair("qwen3_vl_moe")
    batch, _ = vision_cases("qwen3_vl_moe")["right padding"]
    for each in (model, plain):
        each.config.text_config.router_aux_loss_coef = 0.5
    same_step(model, plain, lambda _: batch | {"output_router_logits": True}, "router loss")


@pytest.mark.slow
def test_the_families_own_options(ranks):
    ranks(2, options)


def with_lora(model):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj", "qkv", "linear_fc1"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


def lora(before):
    model, plain = vision_pair("qwen3_vl", prepare=with_lora if before else lambda model: model)
    if not before:
        model, plain = with_lora(model), with_lora(plain)
    assert sharding_of(model)
    model.gradient_checkpointing_enable()
    check_cases(model, plain, {"packed": vision_cases("qwen3_vl")["packed"]})


@pytest.mark.parametrize("before", [True, False])
@pytest.mark.slow
def test_lora_on_tower_and_text_before_or_after_parallelize(ranks, before):
    ranks(2, lora, before)


def refusals(family):
    model, plain = vision_pair(family)
    rows = [sample(family, 2, image(1, 2), 3), sample(family, 1, image(2, 1), 2, seed=1)]
    batch = packed(rows)
    pixels, fewer = batch["pixel_values"], batch["input_ids"].clone()
    fewer[0, (fewer[0] == IMAGE).nonzero()[-1]] = 7
    faults = [
        ({"input_ids": fewer}, "image tokens, which do not match its .* image features"),
        ({"pixel_values": pixels[0, 0]}, "pixel_values (has shape|must be a tensor of)"),
        ({"mm_encoder_outputs": {}}, "or mm_encoder_outputs, but not both"),
    ]
    if "image_grid_thw" in batch:
        faults.append(({"image_grid_thw": batch["image_grid_thw"][:1]}, "do not match image_grid_thw"))
        faults.append(({"pixel_values": pixels[:-4]}, "but image_grid_thw describes"))
    if "image_sizes" in batch:
        faults.append(({"image_sizes": batch["image_sizes"][:1]}, "a height and a width for each image"))
        faults.append(({"pixel_values": pixels[:, :2]}, r"but needs \[3, 3\] tiles"))
    for fault, message in faults:
        with pytest.raises(sp_train.SequenceParallelError, match=message):
            model(**batch | fault)

    model.get_encoder("image").norm_of_batch = torch.nn.BatchNorm2d(1, affine=False)
    with pytest.raises(sp_train.UnsupportedModelError, match="BatchNorm2d would take its statistics"):
        model(**batch)
    model.get_encoder("image").eval()
    assert_same_step(model(**batch).loss, model, plain_loss(plain, rows), plain, "afterwards")


@pytest.mark.parametrize("family", ["qwen3_vl", "idefics3", "llava_onevision"])
def test_bad_input_is_an_error_on_every_rank(ranks, family):
    ranks(4, refusals, family)
