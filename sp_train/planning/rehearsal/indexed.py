"""What the Triton operators of indexed attention would cost an H100."""

from collections.abc import Callable
from typing import Any

from sp_train.layout.cost import ACCELERATOR
from sp_train.planning.indexer import FP32, attention_seconds
from sp_train.planning.rehearsal.work import MATMUL_RATE, Work


def _attention(meter: object, call: dict[str, Any]) -> Work:
    slabs = call["edges"].shape[1] - 1 if "edges" in call else None
    seconds = attention_seconds(call["q"], call["kv"], call["indices"].shape[1], slabs, ACCELERATOR)
    return Work(launches=1, attention_seconds=seconds, ideal_attention_seconds=seconds)


def _scores(meter: object, call: dict[str, Any]) -> Work:
    """Hidden blocks are counted too."""
    q, keys = call["q"], len(call["k"])
    return Work(launches=1, matmul_seconds=2 * q.numel() * keys / MATMUL_RATE, bytes=len(q) * keys * FP32)


OPERATOR_WORK: dict[str, Callable[[Any, dict[str, Any]], Work]] = {
    "indexed_forward": _attention,
    "indexed_backward": _attention,
    "indexer_scores": _scores,
}
