"""Runs the real kernel classes on `meta` tensors, as an H100 or an Ascend NPU would choose them.

PyTorch's operators work out their shapes on `meta`. The operators of flash-attn 3 and of `torch_npu` need not be
installed, so the two classes here make their results' shapes.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sp_train.compat.patching import shadowed
from sp_train.kernels import Kernel, Scores, cudnn, flash, select
from sp_train.kernels.ascend import Ascend
from sp_train.kernels.flash_attn import Flash3
from sp_train.kernels.indexed import fused as indexed
from sp_train.layout.segments import Segments
from sp_train.planning.attention import backward_scratch
from sp_train.planning.rehearsal.indexed import OPERATOR_WORK
from sp_train.planning.rehearsal.meter import SPECIAL_OPERATORS, CallSize, Meter
from sp_train.planning.rehearsal.values import values_of
from sp_train.planning.rehearsal.work import (
    ATTENTION_RATES,
    MEMORY_RATE,
    Work,
    attention_work,
    count_scores,
    score_flops,
)


class Choice(NamedTuple):
    device_type: str
    kernels: tuple[str, ...]  # in the order in which they are offered a call
    fastest: str  # the operator whose rate counts as ideal


REHEARSED = {
    "cudnn": Choice("cuda", ("cudnn", "torch_cuda", "matmul", "efficient"), "cudnn"),
    "flash3": Choice("cuda", ("flash3", "torch_cuda", "matmul", "efficient"), "flash3"),
    "torch_cuda": Choice("cuda", ("torch_cuda", "matmul", "efficient"), "flash2"),
    "torch_cpu": Choice("cpu", ("torch_cpu",), "flash2"),
    "ascend": Choice("npu", ("ascend",), "ascend"),
}


@contextmanager
def kernels_on_meta(meter: Meter, name: str) -> Iterator[None]:
    device_type, names, fastest = REHEARSED[name]
    flash3, ascend = _Flash3(meter), Ascend()
    ascend.operators = _AscendOperators(meter)
    kernels = select.KERNELS | {"flash3": flash3, "ascend": ascend}

    def choose(q: Tensor, v: Tensor, scores: Scores) -> Kernel:
        posing: Any = SimpleNamespace(device=SimpleNamespace(type=device_type), dtype=q.dtype, shape=q.shape)
        able = (kernels[each] for each in (*names, "reference") if not kernels[each].refuses(posing, v, scores))
        return _Counted(next(able), meter, ATTENTION_RATES[fastest])

    with ExitStack() as stack:
        stack.enter_context(shadowed(select, "kernel_for_meta", choose))
        stack.enter_context(shadowed(flash, "capability", lambda _: (9, 0)))
        stack.enter_context(shadowed(cudnn, "cudnn_version", lambda: 91900))
        stack.enter_context(shadowed(torch.backends.cuda, "is_flash_attention_available", lambda: True))
        if device_type != "cuda":
            stack.enter_context(shadowed(indexed, "TRITON_DEVICES", ()))
        yield


class _Counted(Kernel):
    """Notes each call that a kernel gets, and how long its scores would take at best."""

    def __init__(self, kernel: Kernel, meter: Meter, rate: float) -> None:
        self.name, self._kernel, self._meter, self._rate = kernel.name, kernel, meter, rate
        vars(self).update(merge=kernel.merge, merge_all=kernel.merge_all)

    def refuses(self, q: Tensor, v: Tensor, scores: Scores) -> str | None:
        return None

    def forward(self, q: Tensor, k: Tensor, v: Tensor, segments: Segments, scores: Scores) -> tuple[Tensor, Tensor]:
        with self._noting(q, v, segments, backward=False):
            return self._kernel.forward(q, k, v, segments, scores)

    def backward(self, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:  # type: ignore[override]
        _, q, _, v, _, _, segments, _ = arguments
        with self._noting(q, v, segments, backward=True):
            return self._kernel.backward(*arguments)

    def add_backward(self, dq: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
        _, q, _, v, _, _, segments, _ = arguments
        with self._noting(q, v, segments, backward=True):
            return self._kernel.add_backward(dq, *arguments)

    @contextmanager
    def _noting(self, q: Tensor, v: Tensor, segments: Segments, backward: bool) -> Iterator[None]:
        meter, before = self._meter, self._meter.work
        meter.calls[CallSize(backward, len(q), len(v), q.shape[1], len(segments))] += 1
        yield
        if (done := meter.work - before).matmul_seconds:  # it works by plain operators, which count as attention here
            seconds = done.attention_seconds + done.matmul_seconds + done.bytes / MEMORY_RATE
            meter.work = before.plus(Work(done.launches, done.uploads, done.waits, attention_seconds=seconds))
        flops = _scores(segments) * q.shape[1] * score_flops(q.shape[2] + v.shape[2], backward)
        meter.add(Work(ideal_attention_seconds=flops / self._rate))


_scores = lru_cache(maxsize=1024)(count_scores)


def _launch(
    meter: Meter, operator: str, q: Tensor, v: Tensor, segments: Segments, backward: bool, deterministic: bool = False
) -> Work:
    """`q` and `v` are `[tokens, heads, dim]`. The operator's scratch counts toward the meter's peak."""
    heads, widths = q.shape[1], q.shape[2] + v.shape[2]
    if backward:
        results = (q.numel() + v.shape[:2].numel() * widths) * q.itemsize
        meter.touch("meta", backward_scratch(q, v, len(segments), deterministic) + results)
    return attention_work(operator, segments, heads, widths, backward)


def _segments(cu_q: Tensor, cu_k: Tensor, causal: bool, left: int | None, right: int | None) -> Segments:
    left, right = (None if side is None or side < 0 else side for side in (left, right))
    return Segments(tuple(values_of(cu_q).tolist()), tuple(values_of(cu_k).tolist()), left, 0 if causal else right)


def _batched(backward: bool, meter: Meter, call: dict[str, Any]) -> Work:
    """For tensors that are `[batch, heads, tokens, dim]`."""
    q, v, causal = call["query"], call["value"], call.get("is_causal", False)
    cu_q, cu_k = (tuple(range(0, len(x) * x.shape[2] + 1, x.shape[2])) for x in (q, v))
    rows = (x.new_empty(()).expand(len(x) * x.shape[2], x.shape[1], x.shape[3]) for x in (q, v))
    return _launch(meter, "cudnn", next(rows), next(rows), Segments(cu_q, cu_k, None, 0 if causal else None), backward)


def _stock(backward: bool, meter: Meter, call: dict[str, Any]) -> Work:
    """A model's own `sdpa`, as in some towers, which runs on cuDNN. It is no part of what we could make faster."""
    work = _batched(backward, meter, call)
    return replace(work, ideal_attention_seconds=work.attention_seconds)


def _cudnn(backward: bool, meter: Meter, call: dict[str, Any]) -> Work:
    meter.cudnn_plans.add((backward, call["query"].shape, call["value"].shape, call.get("is_causal", False)))
    if any(x.storage_offset() * x.itemsize % 16 for x in call.values() if isinstance(x, Tensor)):
        raise RuntimeError("cuDNN was given a tensor that is not aligned to 16 bytes")
    return _batched(backward, meter, call)


def _flash2(backward: bool, meter: Meter, call: dict[str, Any]) -> Work:
    bounds = call.get("window_size_left"), call.get("window_size_right")
    segments = _segments(call["cum_seq_q"], call["cum_seq_k"], call["is_causal"], *bounds)
    deterministic = torch.are_deterministic_algorithms_enabled()
    return _launch(meter, "flash2", call["query"], call["value"], segments, backward, deterministic)


def _efficient(backward: bool, meter: Meter, call: dict[str, Any]) -> Work:
    q, v, causal = call["query"][0], call["value"][0], bool(call["custom_mask_type"])
    segments = Segments((0, len(q)), (0, len(v)), None, 0 if causal else None)
    if call["cu_seqlens_q"] is not None:
        segments = _segments(call["cu_seqlens_q"], call["cu_seqlens_k"], causal, None, None)
    return _launch(meter, "efficient", q, v, segments, backward)


SPECIAL_OPERATORS.update(
    OPERATOR_WORK,
    _scaled_dot_product_cudnn_attention=partial(_cudnn, False),
    _scaled_dot_product_cudnn_attention_backward=partial(_cudnn, True),
    _scaled_dot_product_flash_attention=partial(_stock, False),
    _scaled_dot_product_flash_attention_backward=partial(_stock, True),
    _scaled_dot_product_flash_attention_for_cpu=lambda *_: Work(),  # a CPU's time is measured, and not modelled
    _scaled_dot_product_flash_attention_for_cpu_backward=lambda *_: Work(),
    _flash_attention_forward=partial(_flash2, False),
    _flash_attention_backward=partial(_flash2, True),
    _efficient_attention_forward=partial(_efficient, False),
    _efficient_attention_backward=partial(_efficient, True),
)


class _Flash3(Flash3):
    unusable = None

    def __init__(self, meter: Meter) -> None:
        self._meter = meter

    @property
    def interface(self) -> Any:
        return self

    def _flash_attn_forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, **call: Any) -> tuple[Tensor, Tensor]:
        self._meter.add(_launch(self._meter, "flash3", q, v, self._mask(causal, call), backward=False))
        return q.new_empty(*q.shape[:2], v.shape[2]), q.new_empty(q.shape[1], len(q), dtype=torch.float32)

    def _flash_attn_backward(self, *tensors: Tensor, is_causal: bool, **call: Any) -> None:
        _, q, _, v, _, _ = tensors
        self._meter.add(_launch(self._meter, "flash3", q, v, self._mask(is_causal, call), backward=True))

    @staticmethod
    def _mask(causal: bool, call: dict[str, Any]) -> Segments:
        bounds = call["window_size_left"], call["window_size_right"]
        return _segments(call["cu_seqlens_q"], call["cu_seqlens_k"], causal, *bounds)


class _AscendOperators:
    def __init__(self, meter: Meter) -> None:
        self._meter = meter

    def npu_fusion_attention(self, q: Tensor, k: Tensor, v: Tensor, **call: Any) -> list[Tensor]:
        self._meter.add(_launch(self._meter, "ascend", q, v, self._mask(call), backward=False))
        return [q.new_empty(q.shape), *(q.new_empty(*q.shape[:2], 8, dtype=torch.float32) for _ in range(2))]

    def npu_fusion_attention_grad(self, q: Tensor, k: Tensor, v: Tensor, dout: Tensor, **call: Any) -> list[Tensor]:
        self._meter.add(_launch(self._meter, "ascend", q, v, self._mask(call), backward=True))
        return [x.new_empty(x.shape) for x in (q, k, v)]

    def npu_attention_update(self, lses: list[Tensor], outs: list[Tensor], update_type: int) -> list[Tensor]:
        self._meter.add(Work(launches=1, bytes=(len(outs) + 1) * outs[0].nbytes), "npu_attention_update")
        return [torch.empty_like(outs[0]), torch.empty_like(lses[0])]

    @staticmethod
    def _mask(call: dict[str, Any]) -> Segments:
        borders = (0, *call["actual_seq_qlen"]), (0, *call["actual_seq_kvlen"])
        return Segments(*borders, call.get("pre_tockens"), call.get("next_tockens", 0 if call["sparse_mode"] else None))
