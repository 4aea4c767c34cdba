"""Runs `sp-train finetune` on ranks that can be killed. They fork from the `ranks` server, so they import nothing."""

import math
import multiprocessing
import os
import resource
import signal
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import psutil

from tests.support.ranks import DEADLINE, free_port


@dataclass
class Ended:
    codes: list
    log: str


def finetune(world, *words, hooks=(), command="finetune"):
    """No launcher ends the survivors here: each rank has to leave by itself. `hooks` are called on each rank first."""
    context, port = multiprocessing.get_context("forkserver"), free_port()
    with tempfile.NamedTemporaryFile("r") as log:
        words = [command, *map(str, words)]
        ranks = [context.Process(target=_rank, args=(r, world, port, log.name, words, hooks)) for r in range(world)]
        for rank in ranks:
            rank.start()
        try:
            wait_until(lambda: all(rank.exitcode is not None for rank in ranks), log.read)
            wait_until(lambda: not processes_of([rank.pid for rank in ranks]), log.read)
        finally:
            for rank in ranks:
                rank.kill()
        return Ended([rank.exitcode for rank in ranks], log.read())


def succeed(world, *words, hooks=()):
    ended = finetune(world, *words, hooks=hooks)
    assert ended.codes == [0] * world, ended.log
    return ended.log


def wait_until(condition, explain=str, pause=0.05):
    deadline = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < deadline, f"still waiting:\n{explain()}"
        time.sleep(pause)


def processes_of(sessions):
    """The living processes of these sessions."""
    found = []
    for process in psutil.process_iter(["status"]):
        try:
            if process.info["status"] != psutil.STATUS_ZOMBIE and os.getsid(process.pid) in sessions:
                found.append(process)
        except ProcessLookupError:
            pass
    return found


def _rank(rank, world, port, log, words, hooks):
    os.setsid()  # so that whatever this rank leaves behind can be found
    file = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(file, 1)
    os.dup2(file, 2)
    if world > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    from sp_train.cli import main

    for hook in hooks:
        hook()
    sys.exit(main(words))


def _rank_is(rank):
    return int(os.environ.get("RANK", 0)) == rank


def _on(event, action):
    import transformers.trainer

    def call(self, args, state, control, **objects):
        action(state, objects)

    transformers.trainer.DEFAULT_CALLBACKS.append(type("Hook", (transformers.TrainerCallback,), {event: call}))


def signal_during(step, rank, number, workers_too=False, event="on_step_begin"):
    """Sends a signal to one rank as a step begins, or with "on_substep_end" between its micro-batches."""

    def send(state, _):
        if state.global_step + 1 == step and _rank_is(rank):
            (os.killpg if workers_too else os.kill)(os.getpid(), number)

    _on(event, send)


def stop_after(step, world, *words, midway=False, hooks=()):
    """Runs a job until `step` is saved. With `midway`, it is stopped with gradients of the next step half summed."""
    event = "on_substep_end" if midway else "on_step_begin"
    stop = partial(signal_during, step + 1, world - 1, signal.SIGTERM, event=event)
    ended = finetune(world, *words, hooks=[stop, *hooks])
    assert ended.codes == [128 + signal.SIGTERM] * world and f"Step {step} is saved" in ended.log, ended.log
    return ended.log


def spoil_steps(steps):
    """In these steps the loss, and so every gradient, is NaN."""
    from sp_train.finetune.trainer import Finetuner

    def compute_loss(self, *args, real=Finetuner.compute_loss, **kwargs):
        objective, factor = self.objective, math.nan if self.state.global_step + 1 in steps else 1

        def spoiled(model, batch):
            return {"loss": objective(model, batch)["loss"] * factor}

        spoiled.count = objective.count
        with mock.patch.object(self, "objective", spoiled):
            return real(self, *args, **kwargs)

    Finetuner.compute_loss = compute_loss


def report_micro_batches(path):
    """Appends the tokens of each row to `path`, a line for each call of the model on the first rank."""

    def note(_, args, inputs):
        with open(path, "a") as file:
            print(inputs["attention_mask"].sum(1).tolist(), file=file)

    if _rank_is(0):
        _on("on_train_begin", lambda _, objects: objects["model"].register_forward_pre_hook(note, with_kwargs=True))


def die_at(event, pattern, rank=0):
    """Kills one rank just before a file operation: `event` is a Python audit event, on a path like `pattern`."""

    def audit(name, arguments):
        if name == event and isinstance(arguments[0], str | Path) and Path(arguments[0]).match(pattern):
            os.kill(os.getpid(), signal.SIGKILL)

    if _rank_is(rank):
        sys.addaudithook(audit)


def die_writing(pattern, rank):
    """Kills one rank halfway through a file of `torch.save`."""
    import torch

    def save(content, path, real=torch.save, **options):
        real(content, path, **options)
        if Path(path).match(pattern):
            os.truncate(path, os.path.getsize(path) // 2)
            os.kill(os.getpid(), signal.SIGKILL)

    if _rank_is(rank):
        torch.save = save


def fill_disk_after(step, rank):
    """From then on the kernel refuses this rank's writes past 64 KiB of any file."""

    def limit(state, _):
        if state.global_step == step and _rank_is(rank):
            resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))

    _on("on_step_begin", limit)


def break_loader(rank, after):
    """One rank's collator raises, once it has made `after` batches."""
    from sp_train.data.collate import Collator

    made = []

    def collate(self, samples, real=Collator.tokens):
        made.append(None)
        if len(made) > after:
            raise OSError("the image store went away")
        return real(self, samples)

    if _rank_is(rank):
        Collator.tokens = collate


def report_engine(path):
    """At the end, saves Adam's whole state by parameter name, read from the live engine, and the engine's timeout."""
    import torch
    from deepspeed.utils import safe_get_full_optimizer_state

    def report(_, objects):
        zero = objects["optimizer"].optimizer
        zero._hp_optimizer_states_linked = False  # ZeRO-2 links after the first group's step, before the second's
        getattr(zero, "_lazy_init_hp_params_optimizer_state", lambda: None)()
        found = {
            key: {name: safe_get_full_optimizer_state(p, key) for name, p in objects["model"].named_parameters()}
            for key in ("exp_avg", "exp_avg_sq")
        }
        found["steps"] = {int(state["step"]) for state in zero.optimizer.state.values()}
        found["engine"] = type(zero).__name__
        found["timeout"] = zero.dp_process_group._get_backend(torch.device("cpu")).options._timeout.total_seconds()
        if _rank_is(0):
            torch.save(found, path)

    _on("on_train_end", report)
