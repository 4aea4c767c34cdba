"""A rehearsal's findings, in words and for JSON."""

from typing import Any

from sp_train.planning.rehearsal.play import Measurement, Rehearsal
from sp_train.planning.report import amount
from sp_train.planning.search import Option

MOST_LISTED = 4  # sizes of kernel calls


def counted(option: Option, counts: Rehearsal) -> list[str]:
    needed = option.memory
    backward = sum(times for size, times in counts.calls.items() if size.backward)
    forward = [(size, times) for size, times in counts.calls.most_common() if not size.backward]
    sizes = [
        f"           {times:,} forward on {size.queries:,} queries, {size.keys:,} keys, {size.heads} heads and "
        f"{size.segments:,} segment{'s' * (size.segments > 1)}"
        for size, times in forward[:MOST_LISTED]
    ]
    if len(forward) > MOST_LISTED:
        sizes.append(f"           and {len(forward) - MOST_LISTED} more sizes, which --json lists")
    return [
        "Rehearsal of the busiest rank's forward and backward, on meta tensors:",
        f"  Peak     {amount(needed.total_with(counts.activations))}: {amount(counts.activations)} of activations "
        f"({amount(needed.activations)} predicted), and {amount(needed.states)} of the model's states by formula",
        f"  Host     {amount(counts.host)} of offloaded activations and indices",
        f"  Kernels  {counts.calls.total() - backward:,} attention calls forward and {backward:,} backward",
        *sizes,
        f"  Wire     {amount(counts.inside_node)} from inside the node and {amount(counts.between_nodes)} from other "
        "nodes, without ZeRO's",
    ]


def measured(measurement: Measurement, device: str) -> list[str]:
    achieved, peak = measurement.flops_per_second, measurement.peak_flops_per_second
    return [
        f"The same on this machine's {device}. Communication and the optimizer's step are left out:",
        f"  Peak     {amount(measurement.peak)}, with room held for ZeRO's states",
        f"  Compute  {measurement.seconds:,.2f} s, or {measurement.tokens_per_second:,.0f} tokens a second on a device",
        f"  FLOPs    {achieved / 1e12:.3g} TFLOP/s without recomputation: {achieved / peak:.0%} of the "
        f"{peak / 1e12:.3g} that a large matrix product reaches here",
    ]


def plain(option: Option, counts: Rehearsal) -> dict[str, Any]:
    calls = [size._asdict() | {"calls": times} for size, times in counts.calls.items()]
    return vars(counts) | {"peak": option.memory.total_with(counts.activations), "calls": calls}
