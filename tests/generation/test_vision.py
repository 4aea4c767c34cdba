"""Image and video prompts, against the unpatched model in one process."""

import pytest
import torch

from tests.generation.checks import GREEDY, assert_same, check_greedy
from tests.media.families import CONFIGS, END, HEARING_FAMILIES, IMAGE, audio, image, padded, sample, video, vision_pair

NO_PLACEHOLDERS = {"suppress_tokens": list(range(IMAGE, END + 1))}


def media_prompt(family):
    second = image(1, 2) if family != "glm4v" else video(1)  # whose plain model takes no batch with both
    heard = [audio(30)] * (family in HEARING_FAMILIES)
    batch = padded([sample(family, 1, video(3), 5, seed=3), sample(family, 2, second, *heard, 2, seed=1)], "left")
    del batch["labels"]
    return batch


def greedy(family):
    model, plain = (m.eval() for m in vision_pair(family, "sp_ring"))
    batch = media_prompt(family)
    check_greedy(model, plain, batch, (None, len(batch["input_ids"][0]) // 2), **NO_PLACEHOLDERS)


@pytest.mark.parametrize("family", CONFIGS)
def test_left_padded_videos_and_images(ranks, family):
    ranks(2, greedy, family)


def tower_work():
    model, plain = (m.eval() for m in vision_pair("qwen2_5_vl", prefill_chunk=4))
    batch, patches = media_prompt("qwen2_5_vl"), []

    def count(module, args):  # on all modules, since a tower with a hook of its own is not divided
        if module is model.model.visual:
            patches.append(len(args[0]))

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        check_greedy(model, plain, batch, **NO_PLACEHOLDERS)
    assert patches == [(len(batch["pixel_values"]) + len(batch["pixel_values_videos"])) // 2]

    outputs = []
    for each in (model, plain):
        torch.manual_seed(0)
        outputs.append(each.generate(**batch, **GREEDY, **NO_PLACEHOLDERS, do_sample=True, num_return_sequences=2))
    assert_same(*outputs)


def test_each_rank_encodes_its_share_once_however_many_chunks_there_are(ranks):
    ranks(2, tower_work)
