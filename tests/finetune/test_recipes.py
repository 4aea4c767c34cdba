"""Each shipped recipe takes one step on real files with a tiny model of its family."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForImageTextToText

from sp_train.data import load_processor
from sp_train.finetune.recipe import read_recipe
from sp_train.finetune.run import finetune
from tests.experts.test_finetune import save_mixture
from tests.finetune.lesson import SGD_RATE, assert_same_updates, batches_of, parameters, plain_sgd, weights, write_chats
from tests.media.tiers import daily
from tests.support.processors import save_tiny_model
from tests.support.videos import count_decoded, write_video

ROOT = Path(__file__).parents[2]
# An Ascend recipe differs from its twin in the engine's config, so one for each ZeRO stage stands for all.
TWINS = ("ascend-qwen3-vl-8b-video-128k", "ascend-qwen3-vl-8b-video-1m-one-node")
RECIPES = [
    path
    for path in sorted((ROOT / "recipes").glob("*.yaml"))
    if not path.stem.startswith("ascend") or path.stem in TWINS
]
FAMILIES = {  # model: (family, media)
    "Qwen/Qwen3-VL-8B-Instruct": ("qwen3_vl", "video"),
    "Qwen/Qwen2.5-VL-7B-Instruct": ("qwen2_5_vl", "video"),
    "google/gemma-3-12b-it": ("gemma3", "image"),
    "google/gemma-4-31B-it": ("gemma4", "video"),
    "Qwen/Qwen3.5-9B": ("qwen3_5", "video"),
    "zai-org/GLM-4.5-Air": ("glm4_moe", None),
    "HuggingFaceTB/SmolVLM2-256M-Video-Instruct": ("smolvlm", "video"),
    "Qwen/Qwen3-30B-A3B-Instruct-2507": ("qwen3_moe", None),
    "meta-llama/Llama-3.1-8B-Instruct": ("llama", None),
    "HuggingFaceTB/SmolLM2-135M": ("llama", None),
    "HuggingFaceTB/SmolVLM-256M-Instruct": ("smolvlm", "image"),
}


def take_a_step(path, overrides):
    """The exit code, and how many frames this rank has decoded from video files."""
    with pytest.MonkeyPatch.context() as patch:
        decoded = count_decoded(patch.setattr)
        return finetune(read_recipe(path, overrides)), len(decoded)


def write_data(folder, media, rows=1):
    path = write_chats(folder / "data.jsonl", rows, media)
    if media == "video":
        write_video(folder / "v.mp4", range(80), size=(320, 240))
        lines = [json.loads(line) | {"videos": ["v.mp4"]} for line in path.read_text().splitlines()]
        path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


@pytest.mark.parametrize(
    "path", daily(RECIPES, ROOT / "recipes/qwen3-vl-8b-video-128k.yaml"), ids=lambda path: path.stem
)
def test_it_takes_a_step_with_its_own_workers(fresh_ranks, path, tmp_path):
    recipe = read_recipe(str(path), {"data": "any", "output": "any"})
    family, media = FAMILIES[recipe.model]
    model = str((save_mixture if family == "glm4_moe" else save_tiny_model)(family, tmp_path / "model"))
    data = {"train": str(write_data(tmp_path, media))}
    if media == "video":  # the tiny model's patches are a sixteenth of the real one's
        data["max_pixels"] = 32 * 24
    # The first step of a warm-up has a learning rate of zero.
    training = {"max_steps": 1, "warmup_steps": 0, "save_strategy": "no"}
    overrides = {"model": model, "data": data, "output": tmp_path / "out", "size": 2, "training": training}
    overrides["ep_size"] = min(recipe.ep_size, 2)
    if recipe.ep_size > 1:  # accelerate remembers that a process has used DeepSpeed
        fresh_ranks.stop(2)
    for code, decoded in fresh_ranks(2, take_a_step, str(path), overrides):
        assert code == 0 and (media != "video" or 4 <= decoded < 40)  # of 80, where 8 are taken

    step = json.loads((tmp_path / "out/trainer_state.json").read_text())["log_history"][0]
    assert 0 < step["loss"] < 10 and 0 < step["grad_norm"] < 1000
    before, after = weights(tmp_path / "model"), weights(tmp_path / "out")
    if recipe.lora is not None:
        assert all(tensor.any() for tensor in after.values())
    else:
        assert after.keys() == before.keys()
        changed = [name for name in before if not torch.equal(before[name], after[name])]
        assert any("self_attn.q_proj" in name for name in changed)
        assert not any("visual" in name or "vision_" in name for name in changed)


@pytest.mark.slow
def test_divided_reading_trains_as_one_process_does_and_saves_its_media_options(fresh_ranks, tmp_path):
    model, data = save_tiny_model("qwen3_vl", tmp_path / "model"), write_data(tmp_path, "video", rows=4)
    media = {"fps": 0.75, "max_pixels": 32 * 24}
    training = {"optim": "sgd", "learning_rate": SGD_RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    training |= {"train_sampling_strategy": "sequential", "num_train_epochs": 1, "save_strategy": "no"}
    training |= {"gradient_accumulation_steps": 2, "dataloader_num_workers": 2}
    recipe = {"model": model, "data": {"train": str(data), **media}, "output": tmp_path / "out", "training": training}
    assert [code for code, _ in fresh_ranks(2, take_a_step, None, recipe)] == [0, 0]

    plain, trained = (AutoModelForImageTextToText.from_pretrained(folder) for folder in (model, tmp_path / "out"))
    start = parameters(plain)
    saved = load_processor(str(tmp_path / "out")).video_processor
    assert (saved.fps, saved.max_frames, saved.max_video_tokens) == (0.75, 64, 32 * 24 // 8**2)
    plain_sgd(plain, batches_of(data, model, 2, **media))
    assert_same_updates(parameters(trained), parameters(plain), start)
