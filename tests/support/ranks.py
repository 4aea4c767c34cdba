"""Real gloo ranks for tests. Workers are forked from one preloaded server, and reused from test to test."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from unittest import mock

import psutil

DEADLINE = int(os.environ.get("SP_TRAIN_TEST_DEADLINE", 600))  # seconds; only a hang gets near it
MOST_THREADS = 80  # of a worker. Engines leave process groups behind, and each has a thread that polls all the time.
MOST_BYTES = 2 << 30  # of a worker, which keeps much of the memory that its largest test took


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _serve(rank, world, port, pipe):
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(world),
        LOCAL_WORLD_SIZE=str(world),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
    )
    import torch
    import torch.distributed as dist

    import sp_train

    torch.set_num_threads(1)
    simulated = "SP_TRAIN_SIMULATED_LIBRARY" in os.environ
    if simulated:
        torch.npu.set_device(rank)
    backend = "hccl" if simulated else "gloo"
    dist.init_process_group(backend, rank=rank, world_size=world, timeout=timedelta(seconds=DEADLINE))
    with contextlib.suppress(EOFError):
        while True:
            job = pipe.recv_bytes()
            try:
                function, args, kwargs = pickle.loads(job)
                torch.manual_seed(0)
                with mock.patch.dict("sp_train.models.adapters._registered"):  # no adapter outlives its test
                    reply = pickle.dumps((True, function(*args, **kwargs)))
            except BaseException:
                reply = pickle.dumps((False, traceback.format_exc()))
            sp_train.disable()
            if engines := sys.modules.get("transformers.integrations.deepspeed"):
                engines.unset_hf_deepspeed_config()  # or, until it is collected, ZeRO-3 would partition the next model
            pipe.send_bytes(reply)


class Ranks:
    """`ranks(world, function, *args)` calls a module-level function on every rank and returns their results."""

    def __init__(self):
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(os.getenv("SP_TRAIN_TEST_PRELOAD", "tests.support.preload").split(","))
        self._pools = {}

    def __call__(self, world, function, *args, **kwargs):
        if world not in self._pools:
            self._pools[world] = self._start(world)
        pipes = [pipe for _, pipe in self._pools[world]]
        results = {}
        try:
            self._signal(world, signal.SIGCONT)
            for pipe in pipes:
                pipe.send_bytes(pickle.dumps((function, args, kwargs)))
            deadline = time.monotonic() + DEADLINE
            while waiting := [pipe for pipe in pipes if pipe not in results]:
                ready = wait(waiting, timeout=deadline - time.monotonic())
                assert ready, f"ranks {[pipes.index(pipe) for pipe in waiting]} of {world} hang"
                for pipe in ready:
                    passed, results[pipe] = pickle.loads(pipe.recv_bytes())
                    assert passed, f"rank {pipes.index(pipe)} of {world} failed:\n{results[pipe]}"
        except BaseException:
            self.stop(world)  # the others may be stuck in a collective
            raise
        self._signal(world, signal.SIGSTOP)  # an idle pool's threads would take time from the others
        return [results[pipe] for pipe in pipes]

    def _signal(self, world, number):
        for process, _ in self._pools[world]:
            os.kill(process.pid, number)

    def retire_worn_pools(self):
        for world, ((first, _), *_) in list(self._pools.items()):
            worker = psutil.Process(first.pid)
            if worker.num_threads() > MOST_THREADS or worker.memory_info().rss > MOST_BYTES:
                self.stop(world)

    def _start(self, world):
        port, pool = free_port(), []
        for rank in range(world):
            ours, theirs = self._context.Pipe()
            process = self._context.Process(target=_serve, args=(rank, world, port, theirs))
            process.start()
            theirs.close()
            pool.append((process, ours))
        return pool

    def stop(self, *worlds):
        """Ends the workers of these pools, or of all. The next call gets fresh ones."""
        for world in worlds or list(self._pools):
            for process, _ in self._pools.pop(world, []):
                process.kill()
                process.join()
