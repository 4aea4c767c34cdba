"""`sp-train doctor`: what this job runs on, and whether its kernel and its collectives give right results."""

import argparse
import os
import platform
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from sp_train.comm.broadcast import HostBroadcast
from sp_train.comm.device import current_device, device_type
from sp_train.comm.groups import Group, build_group
from sp_train.comm.launch import join, node_of_each_rank
from sp_train.comm.probes import Probe, Probes
from sp_train.compat.versions import too_old
from sp_train.errors import SequenceParallelError
from sp_train.kernels import KERNEL_NAMES, Scores, select_kernel
from sp_train.kernels.check import THOROUGH, CallKind, compare
from sp_train.kernels.select import FUSED, KERNELS
from sp_train.kernels.timing import measure

T = TypeVar("T")

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
PACKAGES = ["sp_train", "torch", "transformers", "accelerate", "deepspeed", "peft", "trl"]
PACKAGES += ["flash-attn", "flash-attn-3", "flash-attn-4", "torch-npu", "megatron-core"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--dtype", choices=DTYPES, help="the training dtype (default: bf16, or fp32 on a CPU)")
    add("--kernel", choices=("auto", *KERNEL_NAMES), default="auto", help="the kernel to check (default: auto)")
    add("--head-dim", type=_positive(int), default=128, help="the model's head width (default: 128)")
    add("--size", type=_positive(int), help="ranks in a group (default: all)")
    add("--megabytes", type=_positive(float), help="each rank's buffer in a collective (default: 256, or 8 on a CPU)")
    add("--timeout", type=_positive(float), default=300, help="seconds to wait for the other ranks (default: 300)")


def run(args: argparse.Namespace) -> int:
    started_here = not dist.is_initialized()
    join(args.timeout)
    world, on_cpu = dist.get_world_size(), device_type() == "cpu"
    if world % (size := args.size or world):
        sizes = ", ".join(str(n) for n in range(1, world + 1) if world % n == 0)
        raise SequenceParallelError(f"--size {size} does not divide the {world} ranks of this job. Use one of {sizes}.")
    dtype = DTYPES[args.dtype or ("fp32" if on_cpu else "bf16")]

    report = Report()
    describe_job(report)
    check_kernel(report, args.kernel, CallKind(current_device(), dtype, args.head_dim, args.head_dim))
    group = build_group(size, args.timeout)
    check_collectives(report, group, dtype, args.megabytes or (8 if on_cpu else 256))
    if group.size > 1:
        check_host_group(report, group, args.timeout)
    report.say(f"\nFAILED: {', '.join(report.failed)}" if report.failed else "\nAll checks passed.")

    dist.barrier()  # launchers end the other ranks as soon as one fails, and rank 0 has the last word
    if started_here:
        dist.destroy_process_group()
    return 1 if report.failed else 0


class Report:
    """Rank 0 prints each line as soon as it is known, so a job that hangs shows where. All ranks fill it in."""

    def __init__(self) -> None:
        self.failed: list[str] = []

    def say(self, line: str) -> None:
        if dist.get_rank() == 0:
            print(line, flush=True)

    def fact(self, label: str, mine: str) -> None:
        """One line if all ranks say the same, and otherwise one for each answer."""
        self._answers(label, _from_each_rank(mine))

    def check(self, label: str, problem: str | None) -> bool:
        """Reports the ranks that have a problem, and returns whether there were none."""
        problems = _from_each_rank(problem)
        if any(problems):
            self.failed.append(label)
            self._answers(label, [f"FAILED: {text}" if text else "ok" for text in problems])
        return not any(problems)

    def row(self, label: str, text: str) -> None:
        self.say(f"  {label:24}{text}")

    def _answers(self, label: str, answers: Sequence[str]) -> None:
        for answer in dict.fromkeys(answers):
            ranks = [rank for rank, theirs in enumerate(answers) if theirs == answer]
            self.row(label, answer if len(ranks) == len(answers) else f"{answer} ({_name_ranks(ranks)})")


def describe_job(report: Report) -> None:
    report.say("Versions")
    report.fact("python", f"{platform.python_version()} on {platform.platform()}")
    for package in PACKAGES:
        report.fact(package, _version(package))
    report.check("releases", too_old())
    report.say("\nDevices")
    report.row("ranks", f"{dist.get_world_size()} on {len(set(node_of_each_rank()))} node(s), {dist.get_backend()}")
    device = current_device()
    if device.type == "cpu":
        report.fact("device", f"{platform.machine()} CPU, {torch.get_num_threads()} thread(s) a rank")
        return
    properties = torch.get_device_module(device).get_device_properties(device)
    report.fact("device", f"{properties.name}, {properties.total_memory / 2**30:.0f} GiB")
    if device.type == "cuda":
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
        report.fact("libraries", f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}, NCCL {nccl}")


def check_kernel(report: Report, name: str, kind: CallKind) -> None:
    report.say(f"\nKernels, in {kind.dtype} at head width {kind.dim} (forward and backward, on the slowest rank)")
    empty, scores = torch.empty(0, 1, kind.dim, dtype=kind.dtype, device=kind.device), Scores(1.0)
    on_cpu = kind.device.type == "cpu"  # elsewhere the reference is too slow to time
    for candidate in (*FUSED[kind.device.type], *(["reference"] if on_cpu else [])):
        seconds, problem = None, KERNELS[candidate].refuses(empty, empty, scores)
        if problem is None:
            seconds, problem = _attempt(measure, KERNELS[candidate], kind)
        slowest = max(_from_each_rank(seconds or 0.0))
        report.fact(candidate, problem or f"{slowest * 1e3:.2f} ms")
    kernel, problem = _attempt(select_kernel, empty, empty, scores, name)
    if not report.check("chosen", problem):
        return
    report.fact("chosen", kernel.name)
    for mask, segments in THOROUGH.items():
        findings, problem = _attempt(compare, kernel, kind, [(mask, segments)])
        wrong = ", ".join(str(finding) for finding in findings or () if not finding.passed)
        if report.check(mask, problem or wrong):
            worst = max(_from_each_rank(max(finding.error for finding in findings)))
            report.row(mask, f"ok, forward and backward within {worst:.1e} (limit {findings[0].limit:.1e})")


def check_collectives(report: Report, group: Group, dtype: torch.dtype, megabytes: float) -> None:
    if group.size == 1:
        report.say("\nCollectives\n  Not checked: a group of one rank has none. Start several under your launcher.")
        return
    report.say(f"\nCollectives, in {dtype} on groups of {group.size}, {megabytes:g} MB a rank (slowest rank's sending)")
    block = max(int(megabytes * 1e6) // dtype.itemsize // group.size, group.size)
    for name, build in Probes(group, dtype, block).all().items():
        probe, problem = _attempt(_verified, build)
        if report.check(name, problem):
            rates = [rate for rate in _from_each_rank(probe.bandwidth()) if rate]
            report.row(name, f"ok, {min(rates) / 1e9:.3g} GB/s" if rates else "ok")


def check_host_group(report: Report, group: Group, timeout: float) -> None:
    """Batches go from host to host over gloo, which picks its network by itself and ignores NCCL's settings."""
    report.say("\nHost group (gloo). If it hangs or fails, set GLOO_SOCKET_IFNAME to the network between the nodes.")
    report.fact("GLOO_SOCKET_IFNAME", os.environ.get("GLOO_SOCKET_IFNAME", "not set: it uses the host name's address"))
    message = torch.arange(2**16)

    def broadcast() -> None:
        if not torch.equal(HostBroadcast(group, timeout)(message if group.rank == 0 else -message), message):
            raise ValueError("it delivered wrong values")

    if report.check("host broadcast", _attempt(broadcast)[1]):
        report.row("host broadcast", "ok")


def _verified(build: Callable[[], Probe]) -> Probe:
    probe = build()
    if not probe.is_right():
        raise ValueError("it delivered wrong values")
    return probe


def _attempt(function: Callable[..., Any], *args: Any) -> tuple[Any, str | None]:
    """The result, or what went wrong. Whatever a driver or a library raises belongs in the report."""
    try:
        return function(*args), None
    except Exception as error:
        return None, f"{type(error).__name__}: {error}"


def _from_each_rank(mine: T) -> list[T]:
    everyone = [mine] * dist.get_world_size()
    dist.all_gather_object(everyone, mine)
    return everyone


def _name_ranks(ranks: Sequence[int]) -> str:
    """[0, 1, 2, 5] is "ranks 0-2, 5"."""
    firsts, lasts = ([rank for rank in ranks if rank + step not in ranks] for step in (-1, 1))
    runs = (str(first) if first == last else f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True))
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {', '.join(runs)}"


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def positive_number(text: str) -> float:
        if not 0 < (number := kind(text)) < float("inf"):
            raise ValueError(text)
        return number

    return positive_number
