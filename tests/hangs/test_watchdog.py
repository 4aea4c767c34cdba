"""Real ranks that hang. The minute of patience is cut to about a second, and a rank is freed once it has been named."""

import logging
import os
import signal
import threading
import time
from datetime import timedelta
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import sp_train
from sp_train.comm.failures import on_first_rank
from sp_train.comm.groups import current_group
from sp_train.compat import torch_distributed
from sp_train.hangs import watchdog
from tests.support.parity import build, text_batch, text_config
from tests.support.traffic import count_traffic
from tests.support.training import arguments, collate, fresh_engines, samples

PATIENCE = 1.2


def _watched(scenario, log, size=None, timeout=1800.0):
    """Runs `scenario` with every rank's messages going to one file. Returns the error that it raised, if any."""
    logger, handler = logging.getLogger("sp_train"), logging.FileHandler(log)
    handler.setFormatter(logging.Formatter("%(levelname)s %(message)s"))
    handler.addFilter(lambda record: record.module == "watchdog")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with patch.object(watchdog, "PATIENCE", PATIENCE):
            sp_train.enable(size=size)
            if timeout < 1800:  # only now, so that a busy machine has time to connect the ranks
                sp_train.disable()
                watchdog.watch_for_hangs(timeout)
        scenario(log)
    except sp_train.SequenceParallelError as error:
        return str(error)
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)


@pytest.fixture
def watch(ranks, tmp_path):
    def run(world, scenario, **options):
        errors = ranks(world, _watched, scenario, tmp_path / "log", **options)
        return (tmp_path / "log").read_text(), errors

    return run


def _sleep_until_named(log):
    deadline = time.monotonic() + 30
    while "WARNING" not in log.read_text() and time.monotonic() < deadline:
        time.sleep(0.3)


class _SlowDisk(torch.utils.data.Dataset):
    def __init__(self, log):
        self.log = log

    def __len__(self):
        return 1

    def __getitem__(self, index):
        if dist.get_rank() == 3:
            _sleep_until_named(self.log)
        return torch.ones(4, 2, 8)


def _stuck_in_the_loader(log):
    for x in torch.utils.data.DataLoader(_SlowDisk(log)):
        sp_train.attention(x, x, x)
        dist.all_reduce(x)


def test_a_rank_stuck_in_its_data_loader_is_named_once_through_a_chain_of_waits(watch):
    log, _ = watch(4, _stuck_in_the_loader, size=2)
    assert log.count("WARNING") == 1 and "The job seems to hang" in log
    assert "ranks 0-1: waiting in all_reduce for ranks 2-3, at " in log
    assert "rank 2: waiting in " in log and " for rank 3, at " in log
    assert f"rank 3: idle, at {__file__}" in log and "in _sleep_until_named" in log
    assert "Likely cause: the data loader is stuck on rank 3." in log


def _late_for(call, log):
    if dist.get_rank() == 1:
        _sleep_until_named(log)
    call()


def _send_to_rank_0():
    (dist.send if dist.get_rank() else dist.recv)(torch.ones(1), 1 - dist.get_rank())


def test_a_receive_is_seen(watch):
    log, _ = watch(2, partial(_late_for, _send_to_rank_0))
    assert "rank 0: waiting in a send or receive for rank 1" in log and "a sleep holds up rank 1" in log


def _without_a_recorder(log):
    with patch.multiple(torch_distributed, RECORDED=(), _recorded=list):
        group = dist.new_group()
        if dist.get_rank() == 1:
            _sleep_until_named(log)
        done = dist.all_reduce(torch.ones(1), group=group, async_op=True)
        _sleep_until_named(log)  # as on an accelerator, where the host does not wait in the collective
        done.wait()


@pytest.mark.slow
def test_a_back_end_that_only_counts_its_calls_is_seen(watch, ranks):
    ranks.stop(2)  # gloo's counts include the sends and receives of earlier tests
    log, _ = watch(2, _without_a_recorder)
    assert "rank 0: waiting in a collective for rank 1" in log and "rank 1: idle" in log


def _frozen(log):
    processes = [None, None]
    dist.all_gather_object(processes, os.getpid())
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
    else:
        threading.Thread(target=lambda: (_sleep_until_named(log), os.kill(processes[1], signal.SIGCONT))).start()
    dist.barrier()


@pytest.mark.slow
def test_a_frozen_process_is_named(watch):
    log, _ = watch(2, _frozen)
    assert "rank 1: not answering" in log and "the process of rank 1 has ended, is frozen" in log


def _compute(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        torch.ones(100, 100).sum()


def _save_to_a_slow_disk(seconds):
    time.sleep(seconds)


def _long_work(log):
    for _ in range(6):  # a long step, whose collectives keep coming
        time.sleep(PATIENCE / 4)
        dist.barrier()
    time.sleep(1.7 * PATIENCE)  # all ranks pause
    on_first_rank(lambda: time.sleep(1.7 * PATIENCE))
    assert log.read_text() == ""
    if dist.get_rank() == 0:
        _compute(1.7 * PATIENCE)
        _save_to_a_slow_disk(1.2 * PATIENCE)
    dist.barrier()


@pytest.mark.slow
def test_long_work_is_no_hang(watch):
    log, _ = watch(2, _long_work)
    assert log.startswith("INFO Some ranks are waiting") and "long work on rank 0" in log and "WARNING" not in log


def _shorten_timeouts(seconds):
    dist.barrier()
    for group in torch_distributed._process_groups():
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=seconds), group)


def _callback_on_rank_0(log):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class LogSamples(TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            _shorten_timeouts(4)
            if state.is_world_process_zero:
                model(**text_batch([9]))

    fresh_engines()
    model, args = build(text_config(), "sp_auto"), TrainingArguments(**arguments(log.parent))
    Trainer(model, args, collate, samples(4), callbacks=[LogSamples()]).train()


def test_a_callback_that_runs_the_model_on_rank_0_is_logged_and_then_raised(watch, ranks):
    log, errors = watch(2, _callback_on_rank_0)
    ranks.stop(2)
    for text in (log, *errors):
        assert "LogSamples.on_step_end runs the model on rank 0 alone" in text
        assert f", under {__file__}" in text and "rank 1: waiting in " in text
    assert errors[0].startswith("Rank 0 gave up after waiting")


def _ddp_without_rank_1(log):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    loss = model(torch.ones(2)).sum()
    _shorten_timeouts(4)
    if dist.get_rank() == 1:
        time.sleep(4.5)
    else:
        loss.backward()


@pytest.mark.slow
def test_an_engines_own_collective_is_explained_before_and_at_the_timeout(watch, ranks):
    log, errors = watch(2, _ddp_without_rank_1, timeout=4.0)
    ranks.stop(2)
    assert "WARNING The job seems to hang" in log and "ERROR The job is about to time out" in log
    assert "rank 0: waiting in all_reduce for rank 1" in errors[0] and "in _ddp_without_rank_1" in errors[0]


def _starts_and_stops():
    def state():
        watching = sum(thread.name == "sp_train watchdog" for thread in threading.enumerate())
        return watching, vars(dist.Work)["wait"], torch.autograd.backward

    before = state()
    with patch.object(watchdog, "PATIENCE", 0.06):
        sp_train.enable()
        sp_train.enable()
    assert state()[0] == 1
    dist.barrier(current_group().handle)
    calls = torch_distributed.calls_started()
    with count_traffic() as traffic:
        time.sleep(0.1)
    assert len(traffic) == 0 and torch_distributed.calls_started() == calls  # it makes no collective of its own
    with pytest.raises(RuntimeError, match="does not require grad"):  # other errors pass as they are
        torch.ones(1).backward()
    sp_train.disable()
    time.sleep(0.1)
    assert state() == before and before[0] == 0


def test_the_watchdog_stops_with_disable(ranks):
    ranks(2, _starts_and_stops)
