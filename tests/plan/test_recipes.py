"""Every shipped recipe, with its own settings, on the hardware that its header names."""

import argparse
import json
import re
from functools import cache
from pathlib import Path

import pytest

from sp_train.cli import main, plan, plan_recipe
from sp_train.cli.recipe import recipe_from
from sp_train.planning.rehearsal.play import count
from sp_train.planning.search import USABLE
from tests.support.processors import save_tiny_model

ROOT = Path(__file__).parents[2]
RECIPES = [path for path in sorted((ROOT / "recipes").glob("*.yaml")) if "#   sp-train plan" in path.read_text()]
RAGGED = 0.95225  # of a recipe's limit, which gives about 125K and 998.5K tokens
# An Ascend recipe differs from its GPU twin in the kernel and the memory, so two stand for all.
REHEARSED = [path for path in RECIPES if not path.stem.startswith("ascend") or "qwen3-vl-8b-video-1" in path.stem]
# Modelled attention time over the ideal, where that is above 1.1, and why.
SLOWER_ATTENTION = {
    "gemma4-31b-video-128k": 4.0,  # no fused kernel is fast at a head width of 512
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
def test_it_fits_and_is_what_plan_recommends(path, capsys):
    assert main(["plan", *command(path), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    given, best = found["as_given"], found["options"][0]
    assert given["fits"] and given["recommended"], (given, best)
    assert (given["size"], given["savings"]) == (best["size"], best["savings"])
    assert given["memory"]["media"] * 8 <= 64e9
    if found["tokens"] >= 2**20:  # or a server would refuse so long a prompt
        assert not any("positions" in note for note in found["notes"])


@pytest.mark.slow
@pytest.mark.parametrize("path", REHEARSED, ids=lambda path: path.stem)
def test_its_rehearsal_fits_is_predicted_and_keeps_a_device_busy(path):
    args, recipe, job = planned(path)
    tokens = int(RAGGED * recipe.data_options.length_limit)
    option = plan_recipe.option_of(recipe, job, tokens, args.memory)
    counts, layers = count(job, option, tokens), len(job.shape.layers)
    work, predicted = counts.work, option.memory.activations
    slowdown = option.speed.imbalance * work.attention_seconds / work.ideal_attention_seconds
    print(
        f"{path.stem}: {option.layout}, {option.memory.total_with(counts.activations) / 2**30:.1f} GiB, predicted "
        f"{predicted / counts.activations:.2f}x; attention {slowdown:.3f}x the ideal; {work.launches / layers:,.0f} "
        f"launches a layer; {work.waits} waits; {counts.cudnn_plans} plans; {work.seconds:.1f} s modelled"
    )
    assert option.memory.total_with(counts.activations) <= USABLE * args.memory
    assert predicted == pytest.approx(counts.activations, rel=0.1)
    if all(layer.attention for layer in job.shape.layers):
        assert slowdown <= SLOWER_ATTENTION.get(path.stem, 1.1)
        assert work.launches / layers <= 5000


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


def test_a_recipe_that_does_not_fit_is_told_what_would(tmp_path, capsys):
    words = ["plan", *command(ROOT / "recipes/llama3.1-8b-text-128k.yaml"), "--tokens", "1M", "--size", "8"]
    assert main(words) == 1
    printed = capsys.readouterr().out
    assert "The recipe does NOT fit" in printed
    keys = printed.partition("Set these in the recipe:\n")[2].replace("\n  ", "\n").strip()
    (tmp_path / "changed.yaml").write_text(f"extends: {words[1]}\n{keys}\n")
    assert main(["plan", str(tmp_path / "changed.yaml"), *words[2:]]) == 0
    assert "These are the recommended settings" in capsys.readouterr().out
