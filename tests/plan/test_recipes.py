"""Every shipped recipe, with its own settings, on the hardware that its header names."""

import argparse
import re
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest

from sp_train.cli import plan
from sp_train.finetune.recipe import read_recipe
from sp_train.layout.cost import rank_layouts
from sp_train.planning.activations import activations
from sp_train.planning.job import Mix, Savings
from sp_train.planning.rehearsal.play import count
from sp_train.planning.search import USABLE, Option
from sp_train.planning.speed import workload
from sp_train.settings import Settings

ROOT = Path(__file__).parents[2]
RECIPES = [path for path in sorted((ROOT / "recipes").glob("*.yaml")) if path.stem != "quickstart"]
every_recipe = pytest.mark.parametrize("path", RECIPES, ids=lambda path: path.stem)
_rehearsed = {}  # an Ascend recipe mostly differs from its GPU twin in the device alone


@cache
def planned(path):
    parser = argparse.ArgumentParser()
    plan.add_arguments(parser)
    model, *flags = re.search(r"#   sp-train plan (.*)", path.read_text())[1].split()
    args, recipe = parser.parse_args([str(ROOT / model), *flags]), read_recipe(str(path), {})
    job, settings = plan._job(args), Settings(**recipe.sp_train)

    def layers(setting):
        return len(job.shape.layers) if setting is True else int(setting)

    # Unless a recipe asks for tiles, a row of short documents gets none.
    counts = map(layers, (settings.keep_attention, settings.offload_activations, settings.keep_activations))
    mix = Mix(bool(settings.tiled_layers), *counts)
    widest_reach = max(job.shape.attentions, key=lambda attention: attention.window is None)
    work = workload(job, widest_reach, recipe.size, args.tokens, minimize_memory=mix.tiled_layers)
    layout = rank_layouts(work, recipe.attention.removeprefix("sp_"), settings.head_degree, settings.head_chunks)[
        0
    ].layout
    savings = Savings(args.zero or 3, bool(mix.offload_activations), fsdp=recipe.ep_size > 1)
    return args, job, Option.of(job, layout, savings, mix, args.tokens)


@every_recipe
def test_its_media_take_at_most_64_gb_of_a_node(path):
    _, job, option = planned(path)
    assert option.memory.media * job.node_ranks <= 64e9
    assert (option.memory.media > 0) == (job.shape.tower is not None)


@pytest.mark.slow
@every_recipe
def test_its_rehearsal_fits_and_is_predicted_within_10_percent(path):
    args, job, option = planned(path)
    key = args.model, args.tokens, args.lora_rank, args.freeze_vision, option.layout, option.mix
    if key not in _rehearsed:
        _rehearsed[key] = count(job, option, args.tokens).activations
    rehearsed = _rehearsed[key]
    print(f"{path.stem}: rehearsed {rehearsed / 2**30:.1f} GiB, predicted {option.memory.activations / 2**30:.1f}")
    assert max(option.memory.total, option.memory.total_with(rehearsed)) <= USABLE * args.memory
    undivided = activations(replace(job, ep_size=1), option.layout, args.tokens, option.mix)  # as experts are played
    assert undivided.peak == pytest.approx(rehearsed, rel=0.1)
