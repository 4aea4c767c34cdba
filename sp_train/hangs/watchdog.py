"""A thread on each rank that notices a long wait, asks the other ranks what they do, and says so.

The ranks talk through the job's store, which works while the communicators are stuck. The training thread takes no
part, so a step pays nothing for this, and an engine's collectives are seen like sp_train's own.
"""

import atexit
import hashlib
import logging
import pickle
import threading
from collections import deque
from dataclasses import replace

import torch.distributed as dist

from sp_train.compat.patching import on_undo
from sp_train.compat.torch_distributed import calls_started, replace_errors
from sp_train.errors import SequenceParallelError
from sp_train.hangs.diagnosis import RankReport, diagnose
from sp_train.hangs.progress import Observer

logger = logging.getLogger("sp_train")

PATIENCE = 60.0  # seconds of waiting before anything is logged, or a third of the timeout if that is less
LOOKS = 6  # in that time
SILENT_AFTER = 4  # reports of a rank, read in a row, that are all the same one


class HangError(SequenceParallelError):
    """A collective has timed out. Unlike sp_train's other errors, it is raised only on the ranks that waited."""


def watch_for_hangs(timeout: float) -> None:
    """Starts this rank's watchdog, until `disable`. `timeout` is the collectives', in seconds."""
    if dist.get_world_size() == 1 or dist.get_backend() == "fake":
        return
    watchdog = _Watchdog(timeout)
    replace_errors(watchdog.error)
    watchdog.start()
    atexit.register(watchdog.stop)  # a thread that is inside torch when Python exits aborts the process
    on_undo(lambda: atexit.unregister(watchdog.stop))
    on_undo(watchdog.stop)


class _Watchdog(threading.Thread):
    def __init__(self, timeout: float) -> None:
        super().__init__(name="sp_train watchdog", daemon=True)
        assert dist.group.WORLD is not None
        self.timeout, self.patience = timeout, min(PATIENCE, timeout / 3)
        self.period = self.patience / LOOKS
        self.rank, self.keys = dist.get_rank(), [f"report/{rank}" for rank in range(dist.get_world_size())]
        # A connection of its own, since the training thread may be blocked on the job's.
        self.store = dist.PrefixStore("sp_train/hangs", dist.group.WORLD.get_group_store().clone())
        self._publish(RankReport())
        self.observer, self.stopping = Observer(idle_after=self.patience / 2), threading.Event()
        self.wait_id, self.speaks, self.logged_level = "", False, logging.NOTSET
        self.beats: deque[list[int]] = deque(maxlen=SILENT_AFTER)
        self.explanation: tuple[dict[str, int], str] | None = None  # and the calls started when it was given

    def run(self) -> None:
        try:
            while not self.stopping.wait(self.period) and dist.is_initialized():
                report = self.observer.report()
                self._publish(report)
                if report.operations:
                    self._follow(report)
        except (RuntimeError, ValueError) as error:  # the store or the process groups have gone: the job is ending
            logger.debug("The watchdog has stopped: %s", error)

    def _publish(self, report: RankReport) -> None:
        self.store.set(self.keys[self.rank], pickle.dumps(report))  # type: ignore[arg-type]  # it takes bytes too

    def stop(self) -> None:
        self.stopping.set()
        self.join(timeout=5)  # it may be waiting for a store whose host is frozen

    def error(self) -> HangError | None:
        """What to raise for a collective that has failed, if this rank was known to wait in it."""
        if self.explanation is None or self.explanation[0] != calls_started():
            return None
        return HangError(
            f"Rank {self.rank} gave up after waiting {self.observer.quiet_for:.0f} s.\n{self.explanation[1]}"
        )

    def _follow(self, report: RankReport) -> None:
        """Of the ranks in one operation, the first to ask speaks for all. So each report is read once, not by each."""
        first = report.operations[0]
        wait_id = f"wait/{_digest(first if first.number is not None else (self.rank, report.started))}"
        if wait_id != self.wait_id:
            self.wait_id, self.logged_level = wait_id, logging.NOTSET
            self.beats.clear()
            self.speaks = self.store.add(f"{wait_id}/speaker", 1) == 1
        if self.speaks:
            self._speak()
        if self.store.check([wait_id]):
            self.explanation = self.observer.calls, self.store.get(wait_id).decode()

    def _speak(self) -> None:
        reports = self._read_reports()
        diagnosis = diagnose(reports)
        if diagnosis is None:
            return
        self.store.set(self.wait_id, diagnosis.text)
        waited = self.observer.quiet_for
        if waited >= self.timeout - 4 * self.period:  # NCCL and HCCL end the process, with no error for Python
            level, headline = logging.ERROR, "The job is about to time out"
        elif waited >= self.patience and (diagnosis.stuck or waited >= self.timeout / 2):
            level, headline = logging.WARNING, "The job seems to hang" if diagnosis.stuck else "The job may time out"
        elif waited >= self.patience:
            level, headline = logging.INFO, "Some ranks are waiting"
        else:
            return
        if level > self.logged_level:
            self.logged_level = level
            # Ranks in different operations each have a speaker, and all of those would say the same.
            state = [report.started for report in reports if report.operations]
            if self.store.add(f"logged/{level}/{_digest(state)}", 1) == 1:
                logger.log(level, "%s, after %.0f s (timeout=%g).\n%s", headline, waited, self.timeout, diagnosis.text)

    def _read_reports(self) -> list[RankReport]:
        reports = [pickle.loads(report) for report in self.store.multi_get(self.keys)]
        self.beats.append([report.beat for report in reports])
        for rank, report in enumerate(reports):
            if len(self.beats) == SILENT_AFTER and self.beats[0][rank] == report.beat:
                reports[rank] = replace(report, silent=True, started={}, operations=())
        return reports


def _digest(value: object) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=8).hexdigest()
