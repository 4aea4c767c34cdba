"""Which kernel serves a call."""

import logging
from functools import cache

from torch import Tensor

from sp_train.errors import SequenceParallelError
from sp_train.kernels.ascend import Ascend
from sp_train.kernels.check import Shape, check_once
from sp_train.kernels.contract import Kernel, Scores
from sp_train.kernels.flash_attn import Flash2, Flash4
from sp_train.kernels.meta import META
from sp_train.kernels.reference import Reference
from sp_train.kernels.torch_cpu import TorchCpu
from sp_train.kernels.torch_cuda import TorchCuda

logger = logging.getLogger("sp_train")

KERNELS = {kernel.name: kernel for kernel in (Flash2(), Flash4(), TorchCuda(), TorchCpu(), Ascend(), Reference())}
KERNEL_NAMES = tuple(KERNELS)
# By device type, fastest first. flash2 is the same code as PyTorch's flash kernel, and adds soft-capping to it.
FUSED = {"cuda": ("flash4", "torch_cuda", "flash2"), "npu": ("ascend",), "cpu": ("torch_cpu",)}
UNCHECKED = ("torch_cpu", "reference")  # the test suite runs these two wherever it runs


def select_kernel(q: Tensor, v: Tensor, scores: Scores, name: str = "auto") -> Kernel:
    """The kernel called `name`, or the fastest that can serve such a call. `q` and `v` may be empty.

    An accelerator's kernel is compared with the reference the first time that it is chosen for such a call.
    """
    if q.is_meta:
        return META
    kernel = choose(q, v, scores, name)
    if kernel.name not in UNCHECKED:
        check_once(kernel, Shape(q.device, q.dtype, q.shape[-1], v.shape[-1], bool(scores.softcap), scores.dropout > 0))
    return kernel


def choose(q: Tensor, v: Tensor, scores: Scores, name: str) -> Kernel:
    """`select_kernel` without the check."""
    if name != "auto" and name not in KERNELS:
        raise SequenceParallelError(f'kernel={name!r} is unknown. Use "auto" or one of {", ".join(KERNEL_NAMES)}.')
    refusals: list[str] = []
    for candidate in (*FUSED.get(q.device.type, ()), "reference") if name == "auto" else (name,):
        reason = KERNELS[candidate].refuses(q, v, scores)
        if reason is None:
            _announce(candidate, q.device.type, "; ".join(refusals))
            return KERNELS[candidate]
        refusals.append(f"{candidate} {reason}")
    raise SequenceParallelError(f'The kernel {refusals[-1]}. Set kernel="auto" to get one that can serve this call.')


@cache  # so each choice is logged once
def _announce(name: str, device_type: str, refusals: str) -> None:
    if name == "reference":
        why = f": {refusals}" if refusals else ""
        logger.warning("attention on %s runs on the reference kernel, which is exact but slow%s", device_type, why)
    else:
        logger.info("attention on %s runs on the %s kernel", device_type, name)
