"""Tells a rank that does long work from one that is stuck, by looking at it now and then from another thread."""

import sys
import threading
import time
from contextlib import suppress
from itertools import count

import psutil

from sp_train.compat.torch_distributed import Operation, blocked_in, calls_started, unfinished
from sp_train.hangs.diagnosis import RankReport
from sp_train.hangs.stack import Activity, Location, locate

BUSY = 0.05  # of one core. A thread that polls or sleeps uses less.


class Observer:
    """Observes the thread that made it. That thread is idle after `idle_after` seconds without a sign of work."""

    def __init__(self, idle_after: float) -> None:
        self._thread, self._idle_after, self._beats = threading.get_ident(), idle_after, count(1)
        self.calls: dict[str, int] = {}
        self._operations: list[Operation] | None = None
        self._location, self._cpu_seconds = Location(), 0.0
        self._looked = self._communicated = self._worked = time.monotonic()

    @property
    def quiet_for(self) -> float:
        """Seconds since a collective last started or finished."""
        return time.monotonic() - self._communicated

    def report(self) -> RankReport:
        now, calls = time.monotonic(), calls_started()
        frame = sys._current_frames().get(self._thread)
        if calls != self.calls or frame is None:  # in a healthy job, this is all that ever runs
            self.calls, self._operations = calls, None
            self._looked = self._communicated = self._worked = now
            return RankReport(next(self._beats), started=calls)

        operations, started = unfinished()
        if not any(call.certain for call in operations) and (call := blocked_in(frame)):
            operations.append(call)
        if self._operations not in (None, operations):
            self._communicated = now
        location, cpu_seconds = locate(frame), _cpu_seconds()
        # Two kinds of work show no CPU time: writing to a slow disk, and backward on an accelerator's own thread.
        unseen = Activity.SAVING in location.activities or frame.f_globals.get("__name__") == "torch.autograd.graph"
        if unseen or location != self._location or cpu_seconds - self._cpu_seconds > BUSY * (now - self._looked):
            self._worked = now
        self._operations, self._location, self._cpu_seconds, self._looked = operations, location, cpu_seconds, now
        working = now - self._worked < self._idle_after
        return RankReport(next(self._beats), working, calls | started, tuple(operations), location)


def _cpu_seconds() -> float:
    """Of Python's other threads and of child processes. The back ends' own threads spin while they wait."""
    process = psutil.Process()
    threads = {thread.native_id for thread in threading.enumerate()} - {threading.get_native_id()}
    seconds = sum(thread.user_time + thread.system_time for thread in process.threads() if thread.id in threads)
    seconds += process.cpu_times().children_user
    for child in process.children(recursive=True):
        with suppress(psutil.Error):  # it has just ended
            seconds += sum(child.cpu_times()[:4])
    return seconds
