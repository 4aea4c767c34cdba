"""Installs a version of megatron-core beside the environment, and stands in for the GPU that it takes for granted."""

import contextlib
import functools
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import torch

CACHE = Path(__file__).parents[2] / ".cache" / "megatron"


def install(version):
    """Without its dependencies, which would replace torch. What it imports, the environment already has."""
    target = CACHE / f"{version}-{sys.implementation.cache_tag}"
    if not target.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", f"{scratch}/site"]
            subprocess.run([*pip, f"megatron-core=={version}"], check=True)
            Path(scratch, "site").rename(target)
    return target


def use_on_cpu(path):
    """Makes that Megatron importable, and runnable on the CPU. It cannot be undone, so call it in ranks of its own."""
    sys.path.insert(0, str(path))
    warnings.filterwarnings("ignore", module="megatron")
    torch._dynamo.config.disable = True  # Megatron compiles its fused functions, which only costs time here
    vars(torch.jit).setdefault("script", None)  # gone from torch 2.16; Megatron names it, and then uses torch.compile
    torch.cuda.current_device = lambda: "cpu"
    torch.Tensor.cuda = lambda self, *args, **kwargs: self
    type_of = torch.Tensor.type  # gradient clipping asserts a type's name
    torch.Tensor.type = lambda x, *to: type_of(x, *to) if to else type_of(x).replace("torch.", "torch.cuda.")
    for name in ("tensor", "zeros", "ones", "empty"):
        setattr(torch, name, _on_cpu(getattr(torch, name)))

    # Megatron makes dozens of groups of the same ranks, and each gloo group has a thread that polls.
    new_group = functools.cache(torch.distributed.new_group)
    torch.distributed.new_group = lambda ranks, **options: new_group(tuple(ranks))
    torch.distributed.destroy_process_group = lambda group=None: None

    from megatron.core import tensor_parallel
    from megatron.core.tensor_parallel import random

    # There is no device generator to seed, fork, save or restore. Checkpointing still rewinds the host's.
    tensor_parallel.model_parallel_cuda_manual_seed = lambda seed: None
    random.CudaRNGStatesTracker.fork = lambda *args, **kwargs: contextlib.nullcontext()
    random._set_cuda_rng_state = random._get_cuda_rng_state = lambda *args, **kwargs: None
    torch.cuda.get_rng_state = lambda *args, **kwargs: None


def _on_cpu(factory):
    @functools.wraps(factory)
    def make(*args, pin_memory=False, **kwargs):
        return factory(*args, **(kwargs | {"device": "cpu"} if kwargs.get("device") == "cuda" else kwargs))

    return make
