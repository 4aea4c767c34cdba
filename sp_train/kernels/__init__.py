"""Attention on one device: one contract, several kernels, and the choice among them."""

from sp_train.kernels.contract import Kernel, Scores
from sp_train.kernels.select import KERNEL_NAMES, select_kernel
from sp_train.kernels.varlen import varlen_attention

__all__ = ["KERNEL_NAMES", "Kernel", "Scores", "select_kernel", "varlen_attention"]
