"""SIGTERM or SIGUSR1, sent to any rank, makes the whole job save its last whole step and stop."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch
import torch.distributed as dist

from sp_train.comm.device import current_device

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


class Stopped(Exception):
    """Raised on all ranks at once, between two micro-batches."""

    def __init__(self, number: int) -> None:
        self.signal = signal.Signals(number)


class StopRequest:
    """Whether this rank has been told to stop."""

    def __init__(self) -> None:
        self._signal = 0
        self._listening = False
        self._launchers = _launchers()

    def signal_number(self) -> int:
        """0 while nobody has asked."""
        # The `deepspeed` command dies of a signal without passing it on, which would leave its ranks running.
        return self._signal or (signal.SIGTERM if _launchers() != self._launchers else 0)

    def check(self) -> None:
        """One small collective, which raises `Stopped` on every rank if any has been told to stop."""
        number = torch.tensor(self.signal_number(), dtype=torch.int32, device=current_device())
        dist.all_reduce(number, dist.ReduceOp.MAX)
        if number:
            raise Stopped(int(number))

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Outside this block there is nothing to save, and the signals end the process at once."""
        os.register_at_fork(after_in_child=self._shield_worker)
        previous = {number: signal.signal(number, self._note) for number in _SIGNALS}
        self._listening = True
        try:
            yield
        finally:
            self._listening = False
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _note(self, number: int, frame: object) -> None:
        self._signal = number

    def _shield_worker(self) -> None:
        """Schedulers signal every process of a job, and a loader's worker that died would fail its rank mid-save."""
        if self._listening and hasattr(signal, "sigtimedwait"):
            signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
            threading.Thread(target=_exit_only_with, args=(os.getppid(),), daemon=True).start()


def _exit_only_with(parent: int) -> None:
    while os.getppid() == parent:
        received = signal.sigtimedwait(_SIGNALS, 1)
        if received is not None and received.si_pid == parent and received.si_signo == signal.SIGTERM:
            break
    os._exit(0)


def _launchers() -> list[int]:
    """Under `deepspeed`, the ids of its two processes above this rank. An orphan gets a new parent, so they change."""
    try:
        parent = psutil.Process(os.getppid())
        return [parent.pid, parent.ppid()] if "deepspeed.launcher.launch" in parent.cmdline() else []
    except psutil.Error:
        return []
