"""Every shipped recipe, with its own settings, on the hardware that its header names."""

import argparse
import copy
import json
import os
import re
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
from peft import LoraConfig

from sp_train.cli import main, plan, plan_recipe
from sp_train.cli.recipe import recipe_from
from sp_train.planning.findings import Findings
from sp_train.planning.rehearsal.play import count
from sp_train.planning.search import USABLE, options
from sp_train.planning.shape import shape_of
from tests.support.processors import save_tiny_model

ROOT = Path(__file__).parents[2]
RECIPES = [path for path in sorted((ROOT / "recipes").glob("*.yaml")) if "#   sp-train plan" in path.read_text()]
RAGGED = 0.95225  # of a recipe's limit, which gives about 125K and 998.5K tokens
# An Ascend recipe differs from its GPU twin in the kernel and the memory, so two stand for all.
DISTINCT = [path for path in RECIPES if not path.stem.startswith("ascend") or "qwen3-vl-8b-video-1m" in path.stem]
# A whole model takes long, so only the longest sequence on one node and the largest model are rehearsed whole.
LARGEST = [ROOT / "recipes" / f"{name}.yaml" for name in ("qwen3-vl-8b-video-1m-one-node", "moe-glm4.5-air-lora-256k")]
WHOLE = DISTINCT if os.environ.get("ALL_RECIPES") else LARGEST
# Modelled attention time over the ideal, where that is above 1.1, and why.
SLOWER_ATTENTION = {
    "gemma4-31b-video-128k": 3.0,  # no fused kernel is fast at a head width of 512
    "smollm2-135m-yarn": 1.2,  # nine heads on two ranks
}


def command(path):
    """With the model's dimensions from recipes/models/, so that no network is needed."""
    header = re.search(r"#   sp-train plan (.*)", path.read_text())[1]
    hardware = re.findall(r"--(?:devices|memory|host-memory|kernel) \S+", header)
    return [str(path), "--model", str(ROOT / re.search(r"\S+\.json", header)[0]), *" ".join(hardware).split()]


@cache
def planned(path):
    parser = argparse.ArgumentParser()
    plan.add_arguments(parser)
    args = parser.parse_args(command(path))
    recipe = recipe_from(str(path), args)
    return args, recipe, plan._job(args, recipe)


@pytest.mark.slow
@pytest.mark.parametrize("path", RECIPES, ids=lambda path: path.stem)
def test_it_fits_and_is_what_plan_recommends(path):
    args, recipe, job = planned(path)
    tokens, budget = recipe.data_options.length_limit, plan._budget(args, recipe)
    own = plan_recipe.option_of(recipe, job, tokens, args.memory)
    assert budget.admits(job, own.memory) and own.memory.media * job.ranks_per_node <= 64e9
    if tokens >= 2**20:  # or a server would refuse so long a prompt
        assert job.shape.config.get_text_config().max_position_embeddings >= tokens
    if path in DISTINCT:
        found = options(job, replace(budget, sizes=[own.layout.size], keeps_activations=False), tokens)
        assert Findings(job, budget, tokens, found, [], own).recipe_agrees, (own, found[0])


def with_few_layers(job, at_least):
    """One period of the layers' pattern, and a tower of one layer. What a layer does is unchanged."""
    config, kinds = copy.deepcopy(job.shape.config), job.shape.layer_types
    text, layers = config.get_text_config(), max(at_least, *(kinds.index(kind) + 1 for kind in kinds))
    values = config.to_dict()
    own = values if text is config else values["text_config"]
    own["num_hidden_layers"] = layers
    own |= {name: value[:layers] for name, value in own.items() if isinstance(value, list) and len(value) == len(kinds)}
    own.pop("per_layer_config", None)
    vision = values.get("vision_config") or {}
    vision |= {name: 1 for name in ("depth", "num_hidden_layers") if name in vision}
    vision |= {name: [0] for name in ("deepstack_visual_indexes", "fullatt_block_indexes") if name in vision}
    return replace(job, shape=replace(shape_of(type(config).from_dict(values)), adapter=job.shape.adapter))


@pytest.mark.slow
@pytest.mark.parametrize("path", DISTINCT, ids=lambda path: path.stem)
@pytest.mark.every_case
def test_its_layers_keep_a_device_busy_at_a_ragged_length(path):
    args, recipe, job = planned(path)
    if not all(layer.attention for layer in job.shape.layers):
        pytest.skip("its recurrences would be counted as their slow PyTorch functions")
    tokens = int(RAGGED * recipe.data_options.length_limit)
    option = plan_recipe.option_of(recipe, job, tokens, args.memory)
    job = replace(job, media_share=float("gemma" in path.stem))  # only its images change the mask
    work = count(with_few_layers(job, at_least=1), option, tokens).work
    slowdown = option.speed.imbalance * work.attention_seconds / work.ideal_attention_seconds
    print(f"{path.stem}: {option.layout}, attention {slowdown:.3f}x the ideal")
    assert slowdown <= SLOWER_ATTENTION.get(path.stem, 1.1)
    if tokens > 900_000:
        layer = count(with_few_layers(job, at_least=2), option, tokens).work - work
        print(f"  a layer has {layer.launches:,.0f} launches")
        assert layer.launches <= 5000 and layer.waits <= 0  # the first run may upload a constant


@pytest.mark.slow
@pytest.mark.parametrize("path", WHOLE, ids=lambda path: path.stem)
def test_its_whole_rehearsal_fits_and_is_predicted_within_10_percent(path):
    args, recipe, job = planned(path)
    tokens = recipe.data_options.length_limit - 5  # ragged, so that the kernel pads
    option = plan_recipe.option_of(recipe, job, tokens, args.memory)
    rehearsed = count(job, option, tokens).activations
    print(f"{path.stem}: rehearsed {rehearsed / 2**30:.1f} GiB, predicted {option.memory.activations / 2**30:.1f}")
    assert option.memory.total_with(rehearsed) <= USABLE * args.memory
    assert option.memory.activations == pytest.approx(rehearsed, rel=0.1)


def test_a_recipe_is_planned_from_its_data_and_under_the_flags(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_tiny_model("llama", tmp_path / "model")
    Path("run.yaml").write_text("model: model\nsize: 2\ndata: {train: text.jsonl, max_length: 4096}\n")

    def planned_with(*flags, status=0):
        assert main(["plan", "run.yaml", "--devices", "2", "--memory", "1GB", "--cpu", *flags]) == status
        return capsys.readouterr().out

    assert "4,096 tokens in a micro-batch, by the recipe's limit" in planned_with()
    Path("text.jsonl").write_text("".join(json.dumps({"text": "red blue " * n}) + "\n" for n in (5, 90, 30)))
    assert main(["data", "text.jsonl", "--model", "model", "--json"]) == 0
    lengths = sorted(json.loads(line)["tokens"] for line in capsys.readouterr().out.splitlines())
    printed = planned_with()
    assert f"{lengths[-1]:,} tokens in a micro-batch" in printed and "The recipe fits: groups of 2" in printed
    assert json.loads(planned_with("--per-device-train-batch-size", "2", "--json"))["tokens"] == sum(lengths[-2:])
    assert not Path("deepspeed-plan.json").exists()
    LoraConfig(r=3, target_modules=["q_proj"], base_model_name_or_path="model").save_pretrained("adapter")
    assert "trained by LoRA of rank 3" in planned_with("--model", "adapter")


def test_a_recipe_that_does_not_fit_is_told_what_would(tmp_path, capsys):
    words = ["plan", *command(ROOT / "recipes/llama3.1-8b-text-128k.yaml"), "--tokens", "1M", "--size", "8"]
    assert main(words) == 1
    printed = capsys.readouterr().out
    assert "The recipe does NOT fit" in printed
    keys = printed.partition("Set these in the recipe:\n")[2].replace("\n  ", "\n").strip()
    (tmp_path / "changed.yaml").write_text(f"extends: {words[1]}\n{keys}\n")
    assert main(["plan", str(tmp_path / "changed.yaml"), *words[2:]]) == 0
    assert "These are the recommended settings" in capsys.readouterr().out
