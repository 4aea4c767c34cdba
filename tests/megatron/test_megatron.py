"""The real megatron-core on four CPU ranks: context parallelism gives what stock attention gives without it."""

import importlib
import sys
from functools import partial

import pytest

from tests.support.megatron import install, use_on_cpu
from tests.support.ranks import Ranks

pytestmark = pytest.mark.megatron
OLDEST, NEWEST = "0.12.1", "0.16.1"  # the one that Ascend's MindSpeed pairs with, and the last for Python 3.11


def _on_ranks(path, name, *args, **kwargs):
    if str(path) not in sys.path:
        use_on_cpu(path)
    getattr(importlib.import_module("tests.megatron.checks"), name)(*args, **kwargs)


@pytest.fixture(scope="module", params=[OLDEST, NEWEST])
def run(request):
    """`run(name, ...)` calls a function of checks.py on ranks that have this version."""
    pool = Ranks()
    yield partial(pool, 4, _on_ranks, install(request.param))
    pool.stop()


RECOMPUTE_LAYERS = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
SCALES = {"apply_query_key_layer_scaling": True, "softmax_scale": 0.9}
CASES = [
    (1, 2, False, {"cp_comm_type": "p2p"}),
    (1, 2, True, {"cp_comm_type": "all_gather", **RECOMPUTE_LAYERS}),
    (2, 2, False, {"cp_comm_type": "a2a", "window_size": (5, 0), **SCALES}),
    (2, 2, True, {"window_size": (3, 0), "recompute_granularity": "selective"}),
    (1, 4, True, {"cp_comm_type": "a2a+p2p"}),
]


@pytest.mark.parametrize(("tp", "cp", "packed", "options"), CASES)
def test_loss_and_gradients_match_stock_attention(run, tp, cp, packed, options):
    run("matches_stock", tp, cp, packed, **options)


@pytest.mark.parametrize(
    "check",
    [
        "sinks_and_alternating_windows_match_stock",
        "a_mask_of_documents_matches_stock",
        "recomputation_repeats_dropout",
        "comm_types_pick_their_strategy",
        "batches_split_as_megatron_splits_them",
        "the_example_in_the_docs_matches_stock",
        "wrong_settings_are_refused",
        "the_recipe_learns_the_same_at_any_context_size",
    ],
)
def test_that(run, check):
    run(check)
