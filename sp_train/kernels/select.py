"""Which kernel serves a call."""

import logging
from functools import cache

from torch import Tensor

from sp_train.errors import SequenceParallelError
from sp_train.kernels.contract import Kernel, Scores
from sp_train.kernels.reference import Reference
from sp_train.kernels.torch_cpu import TorchCpu

logger = logging.getLogger("sp_train")

KERNELS: dict[str, Kernel] = {kernel.name: kernel for kernel in (TorchCpu(), Reference())}
KERNEL_NAMES = ("flash2", "flash4", "torch_cuda", "torch_cpu", "ascend", "reference")
FUSED = {"cpu": ("torch_cpu",)}  # by device type, fastest first


def select_kernel(q: Tensor, v: Tensor, scores: Scores, name: str = "auto") -> Kernel:
    """The kernel called `name`, or the fastest that can serve such a call. `q` and `v` may be empty."""
    if name != "auto" and name not in KERNELS:
        raise SequenceParallelError(f'kernel={name!r} is unknown. Use "auto" or one of {", ".join(KERNEL_NAMES)}.')
    refusals = []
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
