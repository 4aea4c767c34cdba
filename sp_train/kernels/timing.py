"""Times kernels on the user's own device, once: the figures are kept on disk, and shared by the ranks of a job."""

import hashlib
import json
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from statistics import geometric_mean
from typing import Protocol

import torch
import torch.distributed as dist

from sp_train.kernels.check import CallKind, OnDevice
from sp_train.kernels.contract import Kernel
from sp_train.layout.segments import Segments

TOKENS = {"cpu": 256}  # on other devices:
ACCELERATOR_TOKENS = 30011  # enough to fill a large GPU, and ragged, as real lengths are
REPEATS = 3
PACKAGES = "sp_train", "torch", "flash-attn", "flash-attn-3", "flash-attn-4"

Timings = dict[str, float]  # seconds, by kernel


class Named(Protocol):
    @property
    def name(self) -> str: ...


def measure(kernel: Kernel, kind: CallKind) -> float:
    """Seconds for forward and backward: the geometric mean of a long document, 16 short ones and a ring's step.

    For decoding, seconds for the forward of one query on as many keys.
    """
    tokens, scores = TOKENS.get(kind.device.type, ACCELERATOR_TOKENS), kind.scores()
    generator = torch.Generator(kind.device).manual_seed(0)
    dout, q, k, v = (
        torch.randn(tokens, heads, dim, generator=generator, dtype=kind.dtype, device=kind.device)
        for heads, dim in [(8, kind.value_dim), (8, kind.dim), (2, kind.dim), (2, kind.value_dim)]
    )
    if kind.decoding:
        last = Segments((0, 1), (0, tokens), None, 0)
        return best_time(lambda: kernel.forward(q[:1], k, v, last, scores), kind.device)

    def seconds(segments: Segments) -> float:
        rows = slice(segments.cu_q[-1])

        def step() -> None:
            out, lse = kernel.forward(q[rows], k, v, segments, scores)
            kernel.backward(dout[rows], q[rows], k, v, out.to(q.dtype), lse, segments, scores)

        return best_time(step, kind.device)

    borders = tuple(tokens * document // 16 for document in range(17))
    documents = [Segments(cu_seqlens, cu_seqlens, None, 0) for cu_seqlens in ((0, tokens), borders)]
    return geometric_mean(map(seconds, [*documents, Segments((0, tokens // 2), (0, tokens))]))


def remembered(kernels: Sequence[Named], kind: OnDevice, time_them: Callable[[], Timings]) -> Timings:
    """The timings on disk, or else new ones. Those of the first rank to have any hold for the job, with no waiting."""
    key = _fingerprint(kernels, kind)
    path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "sp_train", "kernels", f"{key}.json")
    try:
        stored = json.loads(path.read_text())
    except (OSError, ValueError):  # none yet, or another rank is writing it
        stored = None
    timings = stored or time_them()
    if timings and dist.is_initialized():
        assert dist.group.WORLD is not None
        store = dist.group.WORLD.get_group_store()
        timings = json.loads(store.compare_set(f"sp_train/kernels/{key}", "", json.dumps(timings)))
    if timings != stored and len(timings) == len(kernels):  # a kernel that has failed gets another try next time
        with suppress(OSError):  # a read-only home only costs the timing again
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(timings))
    return timings


def best_time(run: Callable[[], object], device: torch.device) -> float:
    times = []
    for _ in range(1 + REPEATS):
        torch.get_device_module(device).synchronize(device)
        start = time.perf_counter()
        run()
        torch.get_device_module(device).synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times[1:])  # the first call plans or compiles


def _fingerprint(kernels: Sequence[Named], kind: OnDevice) -> str:
    """Of all that the timings depend on. A device counts by its model, so that like ranks share them."""
    device = kind.device
    model = "cpu" if device.type == "cpu" else torch.get_device_module(device).get_device_name(device)
    versions = [found.version for package in PACKAGES for found in metadata.distributions(name=package)]
    facts = model, ACCELERATOR_TOKENS, [*kind][1:], [kernel.name for kernel in kernels], versions
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
