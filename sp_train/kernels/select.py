"""Which kernel serves a call: the fastest of those that can, and that agree with the reference on this device."""

import logging
from collections.abc import Sequence
from functools import cache

from torch import Tensor

from sp_train.errors import SequenceParallelError, suggest
from sp_train.kernels.ascend import Ascend
from sp_train.kernels.check import CallKind, first_use_problem, in_isolation
from sp_train.kernels.contract import Kernel, Scores, deterministic
from sp_train.kernels.cudnn import Cudnn
from sp_train.kernels.efficient import Efficient
from sp_train.kernels.flash_attn import Flash2, Flash3, Flash4
from sp_train.kernels.matmul import Matmul
from sp_train.kernels.reference import Reference
from sp_train.kernels.timing import Timings, measure, remembered
from sp_train.kernels.torch_cpu import TorchCpu
from sp_train.kernels.torch_cuda import TorchCuda

logger = logging.getLogger("sp_train")

KERNELS: dict[str, Kernel] = {
    kernel.name: kernel()
    for kernel in (Flash2, Flash3, Flash4, Cudnn, TorchCuda, Efficient, Matmul, TorchCpu, Ascend, Reference)
}
KERNEL_NAMES = tuple(KERNELS)
# By device type, in the order that holds under `deterministic` and in a near tie.
FUSED = {
    "cuda": ("flash4", "flash3", "torch_cuda", "cudnn", "flash2", "efficient", "matmul"),
    "npu": ("ascend",),
    "cpu": ("torch_cpu",),
}
UNCHECKED = ("torch_cpu", "reference")  # the test suite runs these two wherever it runs
NEAR_TIE = 1.03  # what noise may add to a timing


def select_kernel(q: Tensor, v: Tensor, scores: Scores, name: str = "auto") -> Kernel:
    """The kernel called `name`, or the fastest that can serve such a call. `q` and `v` may be empty.

    The first call of each kind checks and times the kernels. It makes no collective, so ranks need not call alike.
    """
    if q.is_meta:
        return kernel_for_meta(q, v, scores)
    return _choose(candidates(q, v, scores, name), CallKind.of(q, v, scores), timed=not deterministic(scores))


def kernel_for_meta(q: Tensor, v: Tensor, scores: Scores) -> Kernel:
    """Nothing can be checked or timed without values. A rehearsal replaces this with its device's choice."""
    return KERNELS["reference"]


def candidates(q: Tensor, v: Tensor, scores: Scores, name: str = "auto") -> tuple[Kernel, ...]:
    """The fused kernels that can serve such a call, or else the reference. With a `name`, that kernel."""
    if name != "auto" and name not in KERNELS:
        raise SequenceParallelError(f"kernel={name!r} is unknown.{suggest(name, ('auto', *KERNEL_NAMES))}")
    names = FUSED.get(q.device.type, ()) if name == "auto" else (name,)
    refusals = {each: KERNELS[each].refuses(q, v, scores) for each in names}
    if able := tuple(KERNELS[each] for each, reason in refusals.items() if reason is None):
        return able
    why = "; ".join(f"{each} {reason}" for each, reason in refusals.items())
    if name != "auto":
        raise SequenceParallelError(f'The kernel {why}. Set kernel="auto" to get one that can serve this call.')
    _warn_of_reference(q.device.type, why)
    return (KERNELS["reference"],)


@cache
def _choose(kernels: tuple[Kernel, ...], kind: CallKind, timed: bool) -> Kernel:
    problems: dict[str, str] = {}

    def passes(kernel: Kernel) -> bool:
        if kernel.name not in UNCHECKED and (problem := first_use_problem(kernel, kind)):
            problems[kernel.name] = problem
        return kernel.name not in problems

    def time_them() -> Timings:
        timings = {}
        for kernel in filter(passes, kernels):
            try:
                timings[kernel.name] = in_isolation(measure, kernel, kind)
            except Exception as error:  # whatever a driver or a library raises, another kernel may do
                problems[kernel.name] = f"fails on a long input ({type(error).__name__}: {error})"
        return timings

    timings = remembered(kernels, kind, time_them) if timed and len(kernels) > 1 else {}
    chosen = next(filter(passes, _fastest_first(kernels, timings)), None)
    failures = [f"On {kind}, the {name} kernel {problem}." for name, problem in problems.items()]
    if chosen is None:
        raise SequenceParallelError(
            f'{" ".join(failures)} Set "kernel" to another one ("reference" serves every call), and report this with '
            "the output of `sp-train doctor`."
        )
    for failure in failures:
        logger.warning("%s It is left out. Please report this with the output of `sp-train doctor`.", failure)
    figures = ", ".join(f"{name} {seconds * 1e3:.2f} ms" for name, seconds in timings.items())
    logger.info("attention on %s runs on the %s kernel%s", kind, chosen.name, f" ({figures})" if figures else "")
    return chosen


def _fastest_first(kernels: Sequence[Kernel], timings: Timings) -> list[Kernel]:
    tie = NEAR_TIE * min(timings.values(), default=0.0)
    return sorted(kernels, key=lambda kernel: max(timings.get(kernel.name, float("inf")), tie))


@cache  # so that it is said once
def _warn_of_reference(device_type: str, why: str) -> None:
    logger.warning("attention on %s runs on the reference kernel, which is exact but slow: %s", device_type, why)
