"""A rehearsal's findings, in words and for JSON."""

from dataclasses import asdict
from typing import Any

from sp_train.planning.rehearsal.play import Measurement, Rehearsal
from sp_train.planning.report import amount
from sp_train.planning.search import Option

MOST_LISTED = 4  # sizes of kernel calls


def counted(option: Option, counts: Rehearsal) -> list[str]:
    needed, work = option.memory, counts.work
    backward = sum(times for size, times in counts.calls.items() if size.backward)
    forward = [(size, times) for size, times in counts.calls.most_common() if not size.backward]
    sizes = [
        f"           {times:,} forward on {size.queries:,} queries, {size.keys:,} keys, {size.heads} heads and "
        f"{size.segments:,} segment{'s' if size.segments > 1 else ''}"
        for size, times in forward[:MOST_LISTED]
    ]
    if len(forward) > MOST_LISTED:
        sizes.append(f"           and {len(forward) - MOST_LISTED} more sizes, which --json lists")
    time = (
        f"  Time     {work.seconds:,.2f} s, modelled for an H100 and without communication. Attention on "
        f"{counts.kernel} takes {work.attention_seconds:,.2f} s, where {work.ideal_attention_seconds:,.2f} is ideal"
    )
    return [
        "Rehearsal of the busiest rank's forward and backward, on meta tensors:",
        f"  Peak     {amount(needed.total_with(counts.activations))}: {amount(counts.activations)} of activations "
        f"({amount(needed.activations)} predicted), and {amount(needed.states)} of the model's states by formula",
        f"  Host     {amount(counts.host)} of offloaded activations and indices",
        f"  Kernels  {counts.calls.total() - backward:,} attention calls forward and {backward:,} backward",
        *sizes,
        f"  Work     {work.launches:,.0f} launches, {work.uploads:,.0f} uploads and {work.waits:,.0f} waits for the "
        f"device; {amount(work.bytes)} moved outside matrix products and attention",
        *([] if counts.kernel == "torch_cpu" else [time]),  # a CPU's is measured instead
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
    work = asdict(counts.work) | {"modelled_seconds": counts.work.seconds}
    return vars(counts) | {"peak": option.memory.total_with(counts.activations), "calls": calls, "work": work}
