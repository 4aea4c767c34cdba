"""How ranks find each other, under `deepspeed`, `torchrun`, bare `srun`, or as one plain process."""

import logging
import math
import os
import re
import shutil
import socket
import subprocess
from datetime import timedelta

import torch
import torch.distributed as dist

from sp_train.comm.device import backend_name, device_type
from sp_train.comm.failures import on_every_rank
from sp_train.errors import SequenceParallelError

logger = logging.getLogger("sp_train")

# HCCL keeps time by itself, whatever torch is told. These are the seconds that every Ascend chip accepts.
HCCL_TIMEOUTS = {"HCCL_EXEC_TIMEOUT": (68, 17340), "HCCL_CONNECT_TIMEOUT": (120, 7200)}

# ZeRO-3 and FSDP prefetch on one communicator while attention sends on another. Unless NCCL keeps such kernels in the
# order of their launch, two devices can each wait for the one that the other has not begun. NCCL reads the switch at
# its first launch, which may come before `enable`, so it is set on import.
LAUNCH_ORDER = "NCCL_LAUNCH_ORDER_IMPLICIT"
_started_without_launch_order = dist.is_initialized() and LAUNCH_ORDER not in os.environ
os.environ.setdefault(LAUNCH_ORDER, "1")


def join(timeout: float, *, cpu: bool = False) -> None:
    """Binds this rank's device and starts the default process group, unless it has been started.

    Accelerate and DeepSpeed read torchrun's variables, so those are exported where the launcher has not set them.
    `timeout` is in seconds, and bounds the rendezvous and every later collective of the default group.
    With `cpu`, the job leaves the machine's accelerators alone.
    """
    if not cpu:
        _configure_backend(timeout)
    if dist.is_initialized():
        return
    if "RANK" not in os.environ:
        os.environ.update(_from_srun() if _under_srun() else _alone())
    if "LOCAL_SIZE" in os.environ:  # the deepspeed launcher's name for it
        os.environ.setdefault("LOCAL_WORLD_SIZE", os.environ["LOCAL_SIZE"])
    local_rank = int(os.environ.setdefault("LOCAL_RANK", "0"))
    if not cpu:
        _bind_device(local_rank)

    rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = dist.HashStore() if world == 1 else None  # a lone process needs no port
    dist.init_process_group(
        "gloo" if cpu else backend_name(), rank=rank, world_size=world, store=store, timeout=timedelta(seconds=timeout)
    )


def node_of_each_rank(ranks: dist.ProcessGroup | None = None) -> list[int]:
    """The node of each of the `ranks`, by default the job's, numbered in order of appearance. All must call it."""
    if dist.get_world_size(ranks) == 1:
        return [0]
    # Host names alone do not tell nodes apart: containers on different nodes may share one.
    variables = ("SLURM_NODEID",) if _under_srun() else ("GROUP_RANK", "CROSS_RANK")  # torchrun's, deepspeed's
    names = on_every_rank(lambda: (socket.gethostname(), *map(os.environ.get, variables)), ranks)
    numbers: dict[object, int] = {}
    return [numbers.setdefault(name, len(numbers)) for name in names]


def _configure_backend(timeout: float) -> None:
    """Sets what HCCL reads only from the environment, when it first connects. The user's own values stay."""
    if device_type() == "cuda" and _started_without_launch_order:
        logger.warning(
            "The process group was started before sp_train was imported. If it has run a collective, NCCL does not "
            "keep its kernels in order, and ZeRO-3 or FSDP may hang. Import sp_train first, or set %s=1.",
            LAUNCH_ORDER,
        )
    elif device_type() == "npu":
        for name, (least, most) in HCCL_TIMEOUTS.items():
            os.environ.setdefault(name, str(min(max(math.ceil(timeout), least), most)))


def _under_srun() -> bool:
    # A batch script also has SLURM_PROCID and SLURM_NTASKS, though it is one process. Only a step has this.
    return "SLURM_STEP_NUM_TASKS" in os.environ


def _alone() -> dict[str, str]:
    return {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}


def _from_srun() -> dict[str, str]:
    env = os.environ
    tasks_per_node = [  # "2(x3),1" is [2, 2, 2, 1]
        int(tasks)
        for tasks, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", env["SLURM_STEP_TASKS_PER_NODE"])
        for _ in range(int(repeats or 1))
    ]
    # Jobs and steps that share a node get different ports, all below the kernel's ephemeral range.
    port = 20000 + (int(env["SLURM_JOB_ID"]) * 16 + int(env["SLURM_STEP_ID"])) % 9000
    # With --gpus-per-task=1 each task sees its own device only, as number 0.
    sees_one_device = device_type() != "cpu" and getattr(torch, device_type()).device_count() == 1
    return {
        "RANK": env["SLURM_PROCID"],
        "WORLD_SIZE": env["SLURM_STEP_NUM_TASKS"],
        "LOCAL_RANK": "0" if sees_one_device else env["SLURM_LOCALID"],
        "LOCAL_WORLD_SIZE": str(tasks_per_node[int(env["SLURM_NODEID"])]),
        "MASTER_ADDR": env.get("MASTER_ADDR") or _address(_first_node(env["SLURM_STEP_NODELIST"])),
        "MASTER_PORT": env.get("MASTER_PORT") or str(port),
    }


def _first_node(nodes: str) -> str:
    """The first name of a SLURM host list: "gpu[08-11,15],login" gives "gpu08"."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]


def _address(node: str) -> str:
    """SLURM's name for a node need not resolve. Containers often lack scontrol, and there the name has to do."""
    if shutil.which("scontrol") is None:
        return node
    shown = subprocess.run(["scontrol", "show", "node", node], capture_output=True, text=True).stdout
    found = re.search(r"\bNodeAddr=(\S+)", shown)
    return found[1] if found else node


def _bind_device(local_rank: int) -> None:
    kind = device_type()
    if kind == "cpu":
        return
    devices = getattr(torch, kind)
    if local_rank >= (count := devices.device_count()):
        raise SequenceParallelError(
            f"Local rank {local_rank} has no device: this node shows {count} of type {kind}. "
            f"Start at most {count} ranks on it, or ask the scheduler for more devices."
        )
    devices.set_device(local_rank)
