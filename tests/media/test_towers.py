"""One picture on several ranks, towers that have to run whole, and pieces that the check has found."""

import logging
import threading
from dataclasses import replace
from unittest import mock

import pytest
import torch

import sp_train
from sp_train.comm.groups import current_group
from sp_train.models.adapters import _registered
from sp_train.models.families.tested import FAMILIES
from sp_train.models.media import attention, division, towers
from sp_train.models.sharding import sharding_of
from sp_train.verify.cases import Sampler
from tests.data.helpers import chat, picture, write
from tests.media.families import image, packed, padded, sample, video, vision_config, vision_pair
from tests.media.stock import stock_config, stock_model
from tests.media.test_engines import train_plain, wrap
from tests.media.test_loading import divided
from tests.media.tiers import daily
from tests.support.parity import assert_same_step, plain_loss
from tests.support.training import assert_same_training, fresh_engines, whole_weights


def sharing_every_picture(family, **settings):
    """As if each were large. The tower has a block whose output only the next block reads."""
    adapter = FAMILIES[family]
    sp_train.register_adapter(family, replace(adapter, media=replace(adapter.media, large_picture=0)))
    try:
        deeper = {"depth": 3} | ({"deepstack_visual_indexes": [0]} if family == "qwen3_vl" else {})
        return vision_pair(family, config=vision_config(family, **deeper), **settings)
    finally:
        del _registered[family]


def large_picture(family):
    model, plain = sharing_every_picture(family)
    model.activation_checkpointing_enable({"use_reentrant": False})
    rows = [sample(family, 2, image(5, 7), 3), sample(family, 1, image(1, 2), 4, seed=1)]
    with mock.patch.object(attention, "varlen_attention", wraps=attention.varlen_attention) as kernel:
        assert_same_step(model(**padded(rows)).loss, model, plain_loss(plain, rows), plain)
    calls = [call for call in kernel.call_args_list if call.kwargs["kept"]]
    assert len({id(call.kwargs["kept"]) for call in calls}) == len(calls) - 3  # each block's recomputation reuses it
    return len(kernel.call_args_list[0].args[0])


@pytest.mark.parametrize(
    ("family", "world"),
    daily([("qwen2_5_vl", 3), ("qwen3_vl", 2), ("glm4v", 2)], ("qwen2_5_vl", 3)),
)
def test_the_ranks_share_the_patches_of_a_large_picture(ranks, family, world):
    patches = ranks(world, large_picture, family)
    assert sum(patches) == 4 * 5 * 7 and max(patches) - min(patches) <= 1


def train_two_groups(model, plain, steps, engine="zero3"):
    start = whole_weights(plain)
    wrapped, backward, step = wrap(engine, model)
    for pair in steps:
        backward(wrapped(**pair[current_group().index]).loss)
        step()
    train_plain(plain, steps)
    assert_same_training(whole_weights(model), whole_weights(plain), start)


def large_picture_beside_another_group():
    fresh_engines()
    model, plain = sharing_every_picture("qwen3_vl", size=2)
    large, frames = sample("qwen3_vl", 2, image(4, 5), 3), sample("qwen3_vl", 1, video(4), 3, seed=1)
    with mock.patch.object(towers, "LARGE_PICTURE", 72):  # so that the group with text shrinks its dummy
        train_two_groups(model, plain, [(large, frames), (sample("qwen3_vl", 9), large)])


def found_by_trial_beside_text(model_type):
    """HunYuan calls its merger once for each piece, and ZeRO-3 needs equally many calls on every rank."""
    fresh_engines()
    sp_train.enable(size=2)
    kind, config = stock_config(model_type)
    model, plain = sp_train.parallelize(stock_model(kind, config, "sp_auto")), stock_model(kind, config, "eager")
    assert sharding_of(model).adapter.media.vision[0].irregular
    sampler = Sampler(plain)
    cases = {case.name: case.batch for case in (*sampler.text_cases(), *sampler.media_cases())}
    train_two_groups(model, plain, [(cases["several images"], cases["one row"])])


@pytest.mark.slow
def test_a_large_picture_beside_another_group_under_zero3(ranks):
    ranks(4, large_picture_beside_another_group)


@pytest.mark.slow
def test_a_tower_with_a_loop_over_its_pieces_under_zero3(ranks):
    ranks(4, found_by_trial_beside_text, "hunyuan_vl")


def centred_across_images(family):
    model, plain = vision_pair(family)
    for each in (model, plain):
        projector = each.model.multi_modal_projector if family == "gemma3" else each.model.visual.merger
        projector.register_forward_hook(lambda module, args, features: features - features.mean(0))
    batch = padded([sample(family, 2, image(2, 1), 1, video(3), 3), sample(family, 1, image(1, 2), 4, seed=1)])
    assert_same_step(model(**batch).loss, model, plain(**batch).loss, plain)


@pytest.mark.parametrize("family", daily(["qwen3_vl", "gemma3"]))
def test_a_hook_that_works_across_images_is_exact(ranks, family):
    ranks(2, centred_across_images, family)


def features_would_be_swallowed():
    model, _ = vision_pair("qwen3_vl")
    renamed = mock.patch.object(division, "FEATURES", "renamed_outputs")  # as if transformers had another name for it
    with renamed, pytest.raises(sp_train.UnsupportedModelError, match="forward takes no renamed_outputs"):
        model(**sample("qwen3_vl", 2, image(), 3))


def test_features_go_only_to_a_forward_that_names_them(ranks):
    ranks(2, features_would_be_swallowed)


def notices():
    model, _ = vision_pair("qwen2_5_vl")
    batch, records = packed([sample("qwen2_5_vl", 2, video(2), 3)] * 2), []
    logger, handler = logging.getLogger("sp_train"), logging.Handler()
    handler.emit = records.append
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(logger, "handlers", [handler])
        patch.setattr(logger, "isEnabledFor", lambda level: True)
        loss = model(**batch).loss
        assert model(**batch | {"second_per_grid_ts": batch["second_per_grid_ts"].tolist()}).loss == loss
    return sum("only mark where samples begin" in record.getMessage() for record in records)


def test_two_dimensional_positions_are_announced_once_and_times_may_be_a_list(ranks):
    assert ranks(2, notices) == [1, 0]


def threads_after_evaluations(path, folder):
    trainer, _, data = divided("qwen3_vl", path, folder)

    def decoders():
        return sum(thread.name.startswith("sp_train-media") for thread in threading.enumerate())

    before = decoders()
    for _ in range(4):
        trainer.evaluate(data.dataset)
    assert decoders() <= before + trainer.data_collator.threads


def test_evaluations_share_their_decoding_threads(ranks, tmp_path):
    picture(40, 24).save(tmp_path / "a.png")
    path = write(tmp_path / "rows.jsonl", [chat("<image>What?", "That.", image="a.png")])
    ranks(2, threads_after_evaluations, path, tmp_path)
