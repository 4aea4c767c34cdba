"""Ulysses, chunk of heads by chunk: an all-to-all to `[the shard's tokens, own heads]`, attention, and one back."""

from collections.abc import Callable, Sequence
from typing import Literal

from torch import Tensor

from sp_train.comm.groups import Group
from sp_train.comm.heads import Splits, start_to_heads, start_to_tokens
from sp_train.comm.transfers import Pending
from sp_train.kernels.shapes import precise
from sp_train.layout.heads import Heads, split_heads
from sp_train.layout.plan import Plan

Kind = Literal["q", "kv", "out"]  # a tensor's gradient is of its own kind
# (the chunk's number, this rank's heads in it, the inputs with those heads) -> the outputs with those heads
Compute = Callable[[int, Heads, Sequence[Tensor]], Sequence[Tensor]]


class Ulysses:
    """Only one chunk's copies and fp32 sums are alive at a time, and with `overlap` the next one's buffers."""

    def __init__(self, plan: Plan, group: Group, heads: int, kv_heads: int) -> None:
        self.plan, self.group = plan, group
        self.chunks = split_heads(heads, kv_heads, plan.layout.head_degree, plan.layout.head_chunks)
        first = plan.rank - plan.head_rank
        self.peers = range(first, first + plan.layout.head_degree)
        self.kv_heads_repeat = sum(len(part.kv) for chunk in self.chunks for part in chunk) > kv_heads

    def run(
        self, inputs: Sequence[tuple[Tensor, Kind]], compute: Compute, outputs: Sequence[tuple[Sequence[int], Kind]]
    ) -> list[Tensor]:
        """`inputs` and the `outputs`, which are given by their shapes, are `[own tokens, all heads, dim]`."""
        like, overlap, last = inputs[0][0], self.plan.layout.overlap, len(self.chunks) - 1
        if last == 0 and len(self.peers) == 1:  # nothing to send and nothing to join
            return [x.to(like.dtype) for x in compute(0, self.chunks[0][0], [x for x, _ in inputs])]

        def start_inputs(chunk: int) -> Pending[list[Tensor]]:
            return start_to_heads([(x, self._splits(chunk, kind)) for x, kind in inputs], self.group, self.peers)

        def start_outputs(chunk: int, results: Sequence[Tensor]) -> Pending[None]:
            if not totals:  # no sooner than they are needed
                totals.extend(self._total(shape, kind, like) for shape, kind in outputs)
            parts = [(x, self._splits(chunk, kind)) for x, (_, kind) in zip(results, outputs, strict=True)]
            return start_to_tokens(
                parts, totals, self.group, self.peers, [self._is_summed(kind) for _, kind in outputs]
            )

        totals: list[Tensor] = []
        arriving = returning = None
        for chunk, heads in enumerate(self.chunks):
            arrived = (arriving or start_inputs(chunk)).wait()
            arriving = start_inputs(chunk + 1) if overlap and chunk < last else None
            results = compute(chunk, heads[self.plan.head_rank], arrived)
            del arrived  # each chunk's tensors go before the next ones are made
            if returning:
                returning.wait()
            returning = start_outputs(chunk, results)
            del results
            if not overlap or chunk == last:
                returning.wait()
                returning = None
        return [total.to(like.dtype) for total in totals]

    def _splits(self, chunk: int, kind: Kind) -> Splits:
        placement = self.plan.keys if kind == "kv" else self.plan.queries
        heads = [part.kv if kind == "kv" else part.q for part in self.chunks[chunk]]
        tokens = placement.counts[self.peers.start : self.peers.stop]
        return Splits(tokens, heads, len(placement.shared), shared_travel=kind == "out")

    def _is_summed(self, kind: Kind) -> bool:
        """Whether a total of this kind has places with several terms, or with none."""
        has_shared_rows = len((self.plan.keys if kind == "kv" else self.plan.queries).shared) > 0
        return has_shared_rows or (kind == "kv" and self.kv_heads_repeat)

    def _total(self, shape: Sequence[int], kind: Kind, like: Tensor) -> Tensor:
        """Only the gradient of a KV head that several ranks or chunks read has several terms, and needs fp32."""
        dtype = precise(like.dtype) if kind == "kv" and self.kv_heads_repeat else like.dtype
        return (like.new_zeros if self._is_summed(kind) else like.new_empty)(shape, dtype=dtype)
