"""Named ranges for torch's profiler, and through it for Nsight."""

from contextlib import AbstractContextManager, nullcontext
from typing import Literal

import torch

from sp_train.compat.torch import profiler_is_on

Stage = Literal["plan", "exchange", "kernel", "merge", "tower", "loss"]


def stage(name: Stage) -> AbstractContextManager[object]:
    """`with stage("plan"):` shows as `sp_train::plan`. With no profiler running, it makes no call into torch."""
    return torch.profiler.record_function(f"sp_train::{name}") if profiler_is_on() else nullcontext()
