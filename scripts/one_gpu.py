"""Tries sp_train on a machine with one NVIDIA GPU, and says what passed. It needs the extras `all` and `dev`.

    python scripts/one_gpu.py                  # every stage
    python scripts/one_gpu.py strategies step  # some stages
    python scripts/one_gpu.py --cpu            # the same code at tiny sizes over gloo, to see that it runs

It first gives each kernel the ragged calls of a million-token job. Then it runs the `gpu` tests, `finetune` and every
strategy between NCCL ranks that share the card, and four measures in bf16 at the shape of an 8B model. It needs no
network. It fails if a stage fails, but not if a measure misses its mark or a stage lacks a package and is skipped.
"""

import argparse
import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from multiprocessing.connection import wait
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))  # so that a checkout runs without being installed
# Before torch loads. Ranks are forked, so this process must look for the GPU without waking it.
os.environ.update(OMP_NUM_THREADS="1", PYTORCH_NVML_BASED_CUDA_CHECK="1", TOKENIZERS_PARALLELISM="false")
os.environ.update(HF_HUB_OFFLINE="1")

import psutil
import torch
import torch.distributed as dist

from sp_train.comm.launch import join
from tests.support.ranks import free_port

ROOT = Path(__file__).resolve().parents[1]
# (attention name, head_degree) on four ranks: each strategy, and both grids of two dimensions.
LAYOUTS = [("sp_ulysses", None), ("sp_allgather", None), ("sp_ring", None), ("sp_allgather", 2), ("sp_ring", 2)]
MEASURES = "attention", "step", "memory", "rehearsal"


def ragged(device, folder):
    from tests.gpu.ragged import check_ragged_calls

    tokens = 2501 if device.type == "cpu" else 998_500
    return "passed", f"one head on {tokens:,} tokens, at odd offsets: {', '.join(check_ragged_calls(tokens, device))}"


def gpu_tests(device, folder):
    if device.type == "cpu":
        return "skipped", "they need a GPU"
    files = ["tests/gpu", "tests/kernels/test_gpu.py", "tests/kernels/test_indexed.py"]
    done = subprocess.run([sys.executable, "-m", "pytest", "-q", "-m", "gpu", *files], cwd=ROOT, capture_output=True)
    printed = done.stdout.decode()
    assert done.returncode == 0, printed + done.stderr.decode()
    summary = printed.splitlines()[-1]
    return "passed" if re.search(r"\d passed", summary) else "skipped", summary


def strategies(device, folder):
    from tests.gpu.checks import close_in_bf16, exact_in_fp32

    for attention, degree in LAYOUTS:
        exact_in_fp32(attention, device.type, head_degree=degree)
        close_in_bf16(attention, device.type, head_degree=degree)
    return "passed", f"{len(LAYOUTS)} layouts over {dist.get_backend()}, in fp32 and bf16, against the plain model"


def finetune(device, folder):
    from sp_train.cli import main
    from sp_train.comm.failures import on_first_rank
    from tests.gpu.checks import assert_learnt, colour_lesson

    backend = dist.get_backend()
    words = on_first_rank(lambda: colour_lesson("qwen3_vl", "zero3", folder))
    assert main([*words, "--size", "2"]) == 0
    if os.environ["RANK"] == "0":
        assert_learnt(folder)
    return "passed", f"a tiny Qwen3-VL learns under ZeRO-3, over {backend}"


def measure(name):
    def stage(device, folder):
        from scripts.bench import gpu_measures

        figure, mark, reached = getattr(gpu_measures, name)(device)
        if device.type == "cpu":  # the marks are for a GPU, at full size
            return "ran", figure
        return "reached" if reached else "missed", f"{figure}. The mark is {mark}"

    return stage


# Name -> what each rank does, how many ranks, the seconds after which it counts as hung, and the packages it needs.
STAGES = {
    "ragged": (ragged, 1, 240, []),
    "tests": (gpu_tests, 1, 420, ["pytest"]),
    "finetune": (finetune, 2, 300, ["transformers", "deepspeed", "datasets", "torchvision"]),
    "strategies": (strategies, 4, 300, ["transformers", "torchvision"]),
    **{name: (measure(name), 1, 300, ["transformers", "deepspeed"]) for name in MEASURES},
}


def play_rank(stage, rank, world, kind, port, folder):
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # the libraries' chatter stays out of the results
    # Each rank poses as a node with one device. NCCL then lets them share it, and talks over loopback sockets.
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world), LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), DS_ACCELERATOR=kind, GLOO_SOCKET_IFNAME="lo")
    os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    os.environ.update(NCCL_MULTI_RANK_GPU_ENABLE="1")
    device = torch.device("cpu") if kind == "cpu" else torch.device(kind, 0)
    if stage is not gpu_tests:  # they start their own ranks
        join(timeout=600, cpu=kind == "cpu")
    else:
        for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_PORT"):
            del os.environ[name]
    outcome = stage(device, folder)
    if dist.is_initialized():
        dist.barrier()
    if rank == 0:
        (folder / "outcome").write_text(json.dumps(outcome))


def run_stage(name, kind, patience):
    """Returns a verdict and its details. A rank that fails has printed why."""
    stage, world, limit, packages = STAGES[name]
    if missing := [package for package in packages if not find_spec(package)]:
        return "skipped", f"it needs {', '.join(missing)}"
    limit *= patience
    context, port, deadline = multiprocessing.get_context("fork"), free_port(), time.monotonic() + limit
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        ranks = [context.Process(target=play_rank, args=(stage, r, world, kind, port, folder)) for r in range(world)]
        for rank in ranks:
            rank.start()
        try:
            while running := [rank.sentinel for rank in ranks if rank.is_alive()]:
                if any(rank.exitcode for rank in ranks):
                    break
                if not wait(running, timeout=deadline - time.monotonic()):
                    return "FAILED", f"still running after {limit:.0f} s"
            if failed := [number for number, rank in enumerate(ranks) if rank.exitcode]:
                return "FAILED", f"on rank {failed[0]}, whose error is printed above"
            return json.loads((folder / "outcome").read_text())
        finally:
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    process.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"any of {', '.join(STAGES)} (default: all)")
    parser.add_argument("--cpu", action="store_true", help="tiny sizes on CPU ranks")
    parser.add_argument("--patience", type=float, default=1, help="multiplies each stage's time limit (default: 1)")
    args = parser.parse_args()
    if unknown := [name for name in args.stages if name not in STAGES]:
        parser.error(f"there is no stage {unknown[0]!r}. The stages are {', '.join(STAGES)}.")
    if not args.cpu and not torch.cuda.is_available():
        parser.error("PyTorch finds no NVIDIA GPU here. Pass --cpu to try the script without one.")

    lines, verdicts = [], []
    for name in args.stages or STAGES:
        print(f"Running {name}", file=sys.stderr, flush=True)
        started = time.monotonic()
        verdict, details = run_stage(name, "cpu" if args.cpu else "cuda", args.patience)
        verdicts.append(verdict)
        lines.append(f"{name:11} {verdict:8} {time.monotonic() - started:4.0f} s  {details}")
    print(f"On {'the CPU' if args.cpu else torch.cuda.get_device_name()}, with torch {torch.__version__}:")
    print(*lines, sep="\n")
    return int("FAILED" in verdicts)


if __name__ == "__main__":
    sys.exit(main())
