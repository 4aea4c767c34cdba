"""SIGTERM or SIGUSR1, sent to any rank, makes the whole job save at the end of the step and stop."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


class StopRequest:
    """This rank's view. The ranks compare views once a step, since they all have to save at the same one."""

    def __init__(self) -> None:
        self._signal = 0
        self._listening = False
        self._launchers = _launchers()

    def signal_number(self) -> int:
        """0 while nobody has asked."""
        # The `deepspeed` command dies of a signal without passing it on, which would leave its ranks running.
        return self._signal or (signal.SIGTERM if _launchers() != self._launchers else 0)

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
            threading.Thread(target=_obey_only, args=(os.getppid(),), daemon=True).start()


def _obey_only(parent: int) -> None:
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
