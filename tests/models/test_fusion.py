"""The setting `compile`. Graphs run here as they are traced; tests/simulated/test_recipes.py has Inductor's code."""

import logging
from contextlib import contextmanager
from functools import partial
from unittest import mock

import peft
import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

from sp_train.kernels import fused
from sp_train.kernels.fused import Fused
from sp_train.models.hooks.fusion import hook_fusion
from tests.families.configs import family_config
from tests.support.parity import check_cases, model_pair, text_batch, text_config


@contextmanager
def compiling(backend="eager", timed=False):
    """Yields the list of what is logged."""
    said = []
    with (
        mock.patch("torch.compile", partial(torch.compile, backend=backend)),
        mock.patch.dict(fused.FEWEST_VALUES, cpu=1),
        mock.patch.object(fused, "_say_once", lambda level, message: said.append((level, message))),
        mock.patch.multiple(fused._Switch, on=True, timed=timed),
    ):
        yield said
    fused.fused.cache_clear()


def prepare(model, lora):
    model.gradient_checkpointing_enable()
    adapters = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, adapters) if lora else model


def train(config, lora, **settings):
    def rows(*lengths):
        return {str(n): (batch := text_batch([n]), [batch]) for n in lengths}

    with compiling() as said:
        settings |= {"compile": True, "deterministic": True}
        model, plain = model_pair(config, "sp_auto", partial(prepare, lora=lora), **settings)
        check_cases(model, plain, rows(41))
        graphs = counters["stats"]["unique_graphs"]
        check_cases(model, plain, rows(48, 57, 96))  # among them the model's own widths
    assert counters["stats"]["unique_graphs"] == graphs
    assert {level for level, _ in said} == {logging.INFO}, said
    return " ".join(message for _, message in said)


@pytest.mark.parametrize(
    ("config", "lora", "settings"),
    [
        (text_config("qwen3"), False, {"tile_tokens": 8}),
        pytest.param(text_config(), True, {"tiled_layers": True, "tile_tokens": 8}, marks=pytest.mark.slow),
        pytest.param(family_config("qwen3_moe"), False, {}, marks=pytest.mark.slow),
    ],
    ids=["tiled mlp", "lora and tiled layers", "experts"],
)
def test_all_parts_are_compiled_once_for_all_lengths_and_are_exact(ranks, config, lora, settings):
    for said in ranks(2, train, config, lora, **settings):
        assert "RMSNorm" in said and "apply_rotary_pos_emb" in said and "_gated" in said


def doubling(graph, _):
    return lambda *inputs: [2 * y for y in graph(*inputs)]


def failing(graph, _):
    raise OSError("no C++ compiler")


@pytest.mark.parametrize(("backend", "words"), [(doubling, "is off by"), (failing, "cannot be compiled")])
def test_a_function_that_fails_its_check_runs_eagerly_with_a_warning(backend, words):
    x = torch.randn(5, 3, requires_grad=True)
    with compiling(backend) as said:
        function = Fused(lambda x: x.sin() + 1)
        for _ in range(2):
            assert function(x).equal(x.sin() + 1)
    ((level, message),) = said
    assert level == logging.WARNING and words in message and x.grad is None


def test_the_check_draws_no_random_numbers():
    x = torch.ones(50, 3)
    with compiling(), torch.random.fork_rng():
        first = Fused(lambda x: nn.functional.dropout(x))(x)
    assert first.equal(nn.functional.dropout(x))


def test_a_slower_function_is_tried_again_at_four_times_the_size_and_small_calls_stay_eager():
    sizes = []

    def noting(graph, _):
        return lambda *inputs: sizes.append(len(inputs[-1])) or graph(*inputs)

    with compiling(noting, timed=True), mock.patch.object(fused, "_seconds") as seconds:
        function = Fused(lambda x: x.sin())
        seconds.side_effect = [2.0, 1.0] * fused.REPEATS + [1.0, 2.0] * fused.REPEATS
        for rows in (4, 15, 16, 5, 20):
            function(torch.ones(rows, 2))
    assert sizes == [4, 16, 16, 20]  # two checks, and then two calls


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.act = nn.SiLU()

    def forward(self, x):
        return self.act(x) * x


class AlsoAdded(Gated):
    def forward(self, x):
        return self.act(x) * x + self.act(x)


def test_an_activation_that_is_watched_or_used_otherwise_stays_a_tensor():
    x, watched, seen = torch.randn(4, 3), Gated(), []
    watched.act.register_forward_hook(lambda module, args, output: seen.append(output))
    for module in (watched, AlsoAdded()):
        wanted = module(x)
        hook_fusion(module)
        with compiling() as said:
            assert module(x).equal(wanted)
        assert said == []
    assert len(seen) == 2
