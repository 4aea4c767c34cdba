import atexit
import gc
import os
import shutil
import sys
import tempfile
from collections import defaultdict
from datetime import date

import pytest

# Set before torch loads, and inherited by every rank and launcher that a test starts.
os.environ.update(
    OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", TOKENIZERS_PARALLELISM="false", HF_HUB_DISABLE_TELEMETRY="1"
)
# On a machine with GPUs, the engines still run on CPU ranks, and looking for a GPU must not spoil the later forks.
os.environ.update(DS_ACCELERATOR="cpu", PYTORCH_NVML_BASED_CUDA_CHECK="1")
# With more ranks than cores, gloo's thread preempts the one that holds its lock and then spins. This policy stops that.
if hasattr(os, "SCHED_BATCH"):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
# What sp_train keeps on disk, such as the check of a data set, stays out of the home folder. Models stay in it.
if "SP_TRAIN_TEST_CACHE" not in os.environ:
    os.environ["SP_TRAIN_TEST_CACHE"] = os.environ["HF_DATASETS_CACHE"] = tempfile.mkdtemp(prefix="sp-train-tests-")
    os.environ.setdefault(
        "HF_HOME", os.path.join(os.getenv("XDG_CACHE_HOME", os.path.expanduser("~/.cache")), "huggingface")
    )
    os.environ["XDG_CACHE_HOME"] = os.environ["SP_TRAIN_TEST_CACHE"]
    atexit.register(shutil.rmtree, os.environ["SP_TRAIN_TEST_CACHE"], ignore_errors=True)

from tests.support.ranks import Ranks


@pytest.fixture(scope="session")
def workers():
    pool = Ranks()
    yield pool
    pool.stop()


@pytest.fixture(scope="session")
def ranks(workers):
    """Some folders override this one."""
    return workers


@pytest.fixture(autouse=True)
def light_workers(workers):
    """Between tests, since one test's calls may build on each other."""
    workers.retire_worn_pools()


@pytest.fixture
def output(tmp_path):
    return tmp_path / "my output"


@pytest.fixture(scope="module")
def fresh_ranks(ranks):
    """Workers for one module alone: a run leaves its marks on a process, such as DeepSpeed's state."""
    ranks.stop(2)
    yield ranks
    ranks.stop(2)


@pytest.fixture(autouse=True)
def no_job_left_behind():
    """A test that calls `enable` in this process starts a job of one rank."""
    yield
    if (dist := sys.modules.get("torch.distributed")) and dist.is_initialized():
        sys.modules["sp_train"].disable()
        dist.destroy_process_group()


def pytest_addoption(parser):
    parser.addoption(
        "--one-in", type=int, default=1, metavar="N", help="of each test's cases, run one in N, by the day"
    )


@pytest.hookimpl(trylast=True)  # after -m and -k
def pytest_collection_modifyitems(config, items):
    """Every test runs each day, and in N days every case has."""
    cases, kept = defaultdict(list), set()
    for item in items:
        cases[item.nodeid.partition("[")[0]].append(item)
    for own in cases.values():
        step = 1 if own[0].get_closest_marker("every_case") else min(config.getoption("one_in"), len(own))
        kept.update(own[date.today().toordinal() % step :: step])
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def pytest_collection_finish():
    gc.freeze()  # or every collection would go through all that has been imported
