"""Installs a version of megatron-core beside the environment, and stands in for the GPU that it takes for granted."""

import contextlib
import functools
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
import warnings
from pathlib import Path
from unittest.mock import MagicMock

import torch

ROOT = Path(__file__).parents[2]
CACHE = ROOT / ".cache" / "megatron"


def install(version):
    """Without its dependencies, which would replace torch. What it imports, the environment already has."""
    target = CACHE / f"{version}-{sys.implementation.cache_tag}"
    if not target.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            _pip(sys.executable, "--no-deps", "--target", f"{scratch}/site", f"megatron-core=={version}")
            Path(scratch, "site").rename(target)
    return target


def python_3_12():
    """An interpreter with pytest and what sp_train needs, made once. None if this machine has no means to make one.

    micromamba is preferred, since conda-forge has a torch for the CPU alone: 0.2 GB to fetch, where PyPI's takes 3.
    """
    prefix = CACHE / "python3.12"
    python, installed = prefix / "bin" / "python", prefix / "installed.txt"
    wanted = [*tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"], "packaging", "pytest"]
    if not installed.exists():
        shutil.rmtree(prefix, ignore_errors=True)  # of an install that was cut short
        CACHE.mkdir(parents=True, exist_ok=True)
        if shutil.which("micromamba"):
            _micromamba(prefix, "python=3.12", "pip", "pytorch=*=cpu_generic*")
        elif shutil.which("python3.12") and subprocess.run(["python3.12", "-V"], capture_output=True).returncode == 0:
            subprocess.run(["python3.12", "-m", "venv", prefix], check=True)
        else:
            return None
    if not installed.exists() or installed.read_text().splitlines() != wanted:
        _pip(python, *wanted)
        installed.write_text("\n".join(wanted))
    return python


def _micromamba(prefix, *packages):
    with tempfile.TemporaryDirectory(dir=CACHE) as downloads:
        # It lists each environment in the home folder. The user's settings there, such as a mirror, still count.
        folders = dict.fromkeys(("HOME", "MAMBA_ROOT_PREFIX", "CONDA_PKGS_DIRS", "XDG_CACHE_HOME"), downloads)
        settings = {"CONDARC": str(file)} if (file := Path.home() / ".condarc").exists() else {}
        create = ["micromamba", "create", "--yes", "--quiet", "--prefix", prefix]
        create += ["--override-channels", "--channel", "conda-forge", *packages]
        subprocess.run(create, env=settings | os.environ | folders, check=True)


def _pip(python, *words):
    subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-cache-dir", *words], check=True)


def use_on_cpu(path):
    """Makes that Megatron importable, and runnable on the CPU. It cannot be undone, so call it in ranks of its own."""
    sys.path.insert(0, str(path))
    warnings.filterwarnings("ignore", module="megatron")
    # Megatron compiles its fused functions, which only costs time here.
    torch.compile = lambda function=None, **options: function or torch.compile
    vars(torch.jit).setdefault("script", None)  # gone from torch 2.16; Megatron names it, and then uses torch.compile
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *args: None
    torch.cuda.is_current_stream_capturing = lambda: False
    stream = MagicMock()
    torch.cuda.Stream.__new__ = lambda *args, **kwargs: stream
    torch.cuda.current_stream = lambda *args: stream
    torch.cuda.stream = lambda stream: contextlib.nullcontext()
    if importlib.util.find_spec("triton") is None:  # a torch for the CPU has none. Megatron imports it, and runs none.
        sys.modules.update(dict.fromkeys(("triton", "triton.language"), MagicMock(__version__="3.0.0")))
    torch.Tensor.cuda = lambda self, *args, **kwargs: self
    type_of = torch.Tensor.type  # gradient clipping asserts a type's name
    torch.Tensor.type = lambda x, *to: type_of(x, *to) if to else type_of(x).replace("torch.", "torch.cuda.")
    for name in ("tensor", "zeros", "ones", "empty"):
        setattr(torch, name, _on_cpu(getattr(torch, name)))

    # The experts' dispatcher turns its split sizes into lists only if they come from a GPU.
    torch.distributed.all_to_all_single = _with_lists(torch.distributed.all_to_all_single)

    # Megatron makes dozens of groups of the same ranks, and each gloo group has a thread that polls.
    new_group = functools.cache(torch.distributed.new_group)
    torch.distributed.new_group = lambda ranks, **options: new_group(tuple(ranks))
    torch.distributed.destroy_process_group = lambda group=None: None

    from megatron.core import tensor_parallel
    from megatron.core.models.common.embeddings import rotary_pos_embedding
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer import multi_latent_attention
    from megatron.core.transformer.moe import moe_utils

    rotary_pos_embedding.torch = _TorchWithoutCuda()
    # Megatron's latent attention and experts take these names of Transformer Engine for granted.
    multi_latent_attention.QuantizedTensor = multi_latent_attention.TELinear = ()  # for isinstance
    moe_utils.te_general_gemm = None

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


def _with_lists(collective):
    @functools.wraps(collective)
    def call(*args, **kwargs):
        sizes = {name: x.tolist() for name, x in kwargs.items() if name.endswith("_sizes") and torch.is_tensor(x)}
        return collective(*args, **kwargs | sizes)

    return call


class _TorchWithoutCuda:
    """For a module that names the device in `torch.device("cuda", index)`."""

    def __getattr__(self, name):
        return (lambda *args: torch.device("cpu")) if name == "device" else getattr(torch, name)
