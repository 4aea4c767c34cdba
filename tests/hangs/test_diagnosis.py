"""The causes that need no real hang to show, and NCCL's records, which a CPU cannot make."""

import bdb
import sys
from unittest.mock import patch

import pytest
import torch.distributed as dist

from sp_train.compat import torch_distributed
from sp_train.compat.torch_distributed import Operation
from sp_train.hangs.diagnosis import MOST_LINES, RankReport, diagnose
from sp_train.hangs.stack import Activity, Location, locate


def waiting(name, communicator="0", *activities, world=2, working=False, place="train.py:1"):
    call = Operation(name, tuple(range(world)), communicator, 5)
    return RankReport(1, working, {communicator: 5}, (call,), Location(place, frozenset(activities)))


def idle(*activities):
    return RankReport(1, False, location=Location("train.py:2", frozenset(activities)))


@pytest.mark.parametrize(
    ("reports", "cause", "stuck"),
    [
        ([waiting("all_gather", "1", Activity.MODEL), waiting("barrier")], "the model runs on rank 0 alone", True),
        ([waiting("all_gather", "0", Activity.SAVING), waiting("barrier")], "is saved on rank 0 alone", True),
        ([waiting("all_reduce"), waiting("barrier")], "have made different calls", True),
        ([waiting("barrier"), idle(Activity.DEBUGGING)], "a debugger has stopped rank 1", True),
        ([waiting("barrier"), idle(Activity.LEAVING)], "has ended early on rank 1", True),
        ([waiting("barrier"), RankReport()], "long work on rank 1", False),
        ([waiting("all_reduce")] * 2, "no rank is missing", True),
        ([waiting("all_reduce", working=True)] * 2, "no rank is missing", False),  # behind a long kernel
    ],
)
def test_causes(reports, cause, stuck):
    diagnosis = diagnose(reports)
    assert cause in diagnosis.text.splitlines()[-1] and diagnosis.stuck == stuck


def test_a_large_job_gets_a_short_message():
    reports = [waiting("all_reduce", world=256, place=f"train.py:{rank // 8}") for rank in range(256)]
    reports[77] = idle(Activity.LOADING)
    lines = diagnose(reports).text.splitlines()
    assert len(lines) == MOST_LINES + 3 and lines[0].startswith(
        "  ranks 72-76, 78-79: waiting in all_reduce for rank 77"
    )
    assert diagnose([RankReport(), idle()]) is None


def test_activities_are_read_from_the_stack():
    found = []

    class Debugger(bdb.Bdb):
        def user_line(self, frame):
            found.append(locate(sys._getframe()))
            self.set_continue()

    def save_checkpoint():
        Debugger().runcall(lambda: None)

    tracer = sys.gettrace()
    save_checkpoint()
    sys.settrace(tracer)
    assert found[0].activities == {Activity.DEBUGGING, Activity.SAVING} and found[0].place.endswith("in user_line")


def _read_as_nccl_records():
    def entry(name, collectives, state, p2p=False):
        fields = {"collective_seq_id": collectives, "is_p2p": p2p, "state": state, "retired": state == "completed"}
        return {"process_group": [dist.group.WORLD.group_name, ""], "profiling_name": f"nccl:{name}", **fields}

    done = [entry("all_reduce", 1, "completed"), entry("send 0->1", 1, "scheduled", True)]
    done.append(entry("coalesced", 1, "completed", True))
    queued = [entry("_all_gather_base", 2, "started"), entry("all_reduce", 3, "scheduled")]
    with patch.object(torch_distributed, "_recorded", lambda: done):
        assert torch_distributed.unfinished()[0] == []
    with patch.object(torch_distributed, "_recorded", lambda: done + queued):
        (call,), latest = torch_distributed.unfinished()
    assert (call.name, call.number, call.ranks, latest) == ("all_gather_base", 2, (0, 1), {call.communicator: 3})


def test_the_oldest_of_the_operations_that_a_device_has_queued_is_the_one_waited_in(ranks):
    ranks(2, _read_as_nccl_records)
