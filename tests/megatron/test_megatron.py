"""The real megatron-core on four CPU ranks: context parallelism gives what stock attention gives without it."""

import importlib
import os
import subprocess
import sys
from functools import partial

import pytest

from tests.support.megatron import ROOT, install, python_3_12, use_on_cpu
from tests.support.ranks import Ranks

pytestmark = pytest.mark.megatron
OLDEST, LAST_FOR_3_11, NEWEST = "0.12.1", "0.16.1", "0.21.0"  # Ascend's MindSpeed pairs with the oldest
HAS_3_12 = sys.version_info >= (3, 12)


def _on_ranks(path, name, *args, **kwargs):
    if str(path) not in sys.path:
        use_on_cpu(path)
    return getattr(importlib.import_module("tests.megatron.checks"), name)(*args, **kwargs)


@pytest.fixture(scope="module", params=[OLDEST, NEWEST if HAS_3_12 else LAST_FOR_3_11])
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
        "pipeline_stages_match_stock",
        "soft_capping_matches_stock",
        "latent_attention_matches_stock",
        "experts_match_stock",
        "wrong_settings_are_refused",
        "attention_settings_are_applied_harmless_or_refused",
        "the_recipe_learns_the_same_at_any_context_size",
    ],
)
def test_that(run, check):
    if reason := run(check)[0]:
        pytest.skip(reason)


@pytest.mark.skipif(HAS_3_12, reason="the tests above have run it")
def test_the_newest_release_on_python_3_12():
    if (python := python_3_12()) is None:
        pytest.skip(f"megatron-core {NEWEST} needs Python 3.12, and this machine has neither python3.12 nor micromamba")
    pytest_there = [python, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--confcutdir", "tests/megatron"]
    pytest_there += [__file__, "-m", "megatron", "-k", NEWEST]
    preload = {"SP_TRAIN_TEST_PRELOAD": "torch._dynamo,torch.distributed.fsdp,torch.distributed.checkpoint,sp_train"}
    done = subprocess.run(pytest_there, cwd=ROOT, env=os.environ | preload, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
