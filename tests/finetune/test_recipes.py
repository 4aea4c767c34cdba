"""Each shipped recipe takes one step with a tiny model of its family, and is predicted to fit the hardware it names."""

import json
import re
from pathlib import Path

import pytest
import torch

from sp_train.cli import main
from sp_train.finetune.engine import engine_config, zero_stage
from sp_train.finetune.recipe import read_recipe
from sp_train.finetune.run import finetune
from tests.finetune.lesson import weights, write_chats
from tests.support.processors import save_tiny_model

ROOT = Path(__file__).parents[2]
RECIPES = sorted((ROOT / "recipes").glob("*.yaml"))
FAMILIES = {  # model: (family, media)
    "Qwen/Qwen3-VL-8B-Instruct": ("qwen3_vl", "video"),
    "Qwen/Qwen2.5-VL-7B-Instruct": ("qwen2_5_vl", "video"),
    "google/gemma-3-12b-it": ("gemma3", "image"),
    "meta-llama/Llama-3.1-8B-Instruct": ("llama", None),
    "HuggingFaceTB/SmolLM2-135M": ("llama", None),
    "HuggingFaceTB/SmolVLM-256M-Instruct": ("smolvlm", "image"),
}


def take_a_step(path, overrides):
    return finetune(read_recipe(path, overrides))


@pytest.mark.parametrize("path", RECIPES, ids=lambda path: path.stem)
def test_it_takes_a_step(fresh_ranks, path, tmp_path):
    recipe = read_recipe(str(path), {"data": "any", "output": "any"})
    family, media = FAMILIES[recipe.model]
    model = save_tiny_model(family, tmp_path / "model")
    data = write_chats(tmp_path / "data.jsonl", rows=1, media=media)
    # The first step of a warm-up has a learning rate of zero.
    training = {"max_steps": 1, "warmup_steps": 0, "save_strategy": "no"}
    overrides = {"model": model, "data": str(data), "output": tmp_path / "out", "size": 2, "training": training}
    assert fresh_ranks(2, take_a_step, str(path), overrides) == [0, 0]

    step = json.loads((tmp_path / "out/trainer_state.json").read_text())["log_history"][0]
    assert 0 < step["loss"] < 10 and 0 < step["grad_norm"] < 1000
    before, after = weights(tmp_path / "model"), weights(tmp_path / "out")
    if recipe.lora is not None:
        assert all(tensor.any() for tensor in after.values())
    else:
        assert after.keys() == before.keys()
        changed = [name for name in before if not torch.equal(before[name], after[name])]
        assert any("layers.0.self_attn.q_proj" in name for name in changed)
        assert not any("visual" in name or "vision" in name for name in changed)


@pytest.mark.parametrize("path", [path for path in RECIPES if path.stem != "quickstart"], ids=lambda path: path.stem)
def test_plan_predicts_that_it_fits(path, tmp_path, monkeypatch, capsys):
    recipe = read_recipe(str(path), {})
    words = re.search(r"#   sp-train (plan .*)", path.read_text())[1].split()
    monkeypatch.chdir(ROOT)
    assert main([*words, "--offload", "none", "--json", "--output", str(tmp_path / "plan.json")]) == 0
    plan = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert plan["tokens"] == recipe.data_options.length_limit
    assert plan["deepspeed"]["sp_train"]["size"] == recipe.size
    assert zero_stage(plan["deepspeed"]) == zero_stage(engine_config(recipe.deepspeed))
    assert ("--freeze-vision" in words, "--lora-rank" in words) == (recipe.freeze_vision, recipe.lora is not None)
