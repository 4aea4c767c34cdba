"""The planner's findings, in words and as a DeepSpeed configuration."""

from dataclasses import replace
from typing import Any

from sp_train.layout.cost import TIE
from sp_train.planning.job import Job, LayerMemoryPolicy
from sp_train.planning.memory import memory
from sp_train.planning.search import USABLE, Budget, Option, least_memory
from sp_train.settings import SECTION
from sp_train.trainers.zero_config import zero_config

GIB = 2**30
COLUMNS = "weights", "gradients", "optimizer", "saved", "working", "total", "host"


def amount(count: float) -> str:
    return f"{count / GIB:,.1f} GiB" if count >= GIB else f"{count / 2**20:,.1f} MiB"


def describe(job: Job, budget: Budget) -> str:
    shape = job.shape
    trained = f"{job.trained_parameters / 1e6:,.0f}M trained"
    trained += f" by LoRA of rank {job.lora_rank}" if job.lora_rank else ""
    lines = [
        f"Model    {shape.parameters / 1e6:,.0f}M parameters, {trained}; {len(shape.layers)} layers of width "
        f"{shape.hidden}; {shape.heads} query and {shape.kv_heads} key heads",
        f"Cluster  {job.devices} x {amount(budget.device)}, {job.ranks_per_node} to a node; "
        f"{amount(USABLE * budget.device)} of each counts as usable",
        f"Kernels  {job.kernel} for attention; per-token work is {'compiled' if job.compiles else 'eager'}",
    ]
    if shape.tower:
        state = "trained" if job.trains_tower else "frozen"
        spread = "divided among the ranks" if shape.divides_tower else "repeated on each rank"
        lines.insert(1, f"Vision   {job.media_share:.0%} of the tokens; the tower is {state}, and {spread}")
    if job.ep_size > 1:
        lines.insert(1, f"Experts  {shape.divisible_experts // job.ep_size} of each layer's on a rank, evenly loaded")
    return "\n".join(lines)


def table(found: list[Option], budget: Budget) -> str:
    name, unit = ("GiB", GIB) if budget.device >= 4 * GIB else ("MiB", 2**20)
    rows = [["size", "layout", "savings", *COLUMNS, "wire", "+ZeRO", "balance", "speed"]]
    for option in found:
        sizes = [
            *(getattr(option.memory, column) for column in COLUMNS),
            option.speed.attention_bytes,
            option.speed.zero_bytes,
        ]
        speed = option.speed.tokens_per_second / found[0].speed.tokens_per_second
        labels = [str(option.layout.size), str(option.layout), str(option.engine)]
        rows.append(
            [*labels, *(f"{size / unit:,.1f}" for size in sizes), f"{option.speed.imbalance:.2f}", f"{speed:.2f}"]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(cell.ljust(widths[i]) if i in (1, 2) else cell.rjust(widths[i]) for i, cell in enumerate(row))
        for row in rows
    ]
    legend = (
        f"Sizes are in {name}, for the busiest rank. saved, working: activations. wire, +ZeRO: received in a step.\n"
        "balance: its attention work over the mean. speed: tokens a second, beside the first row."
    )
    return "\n".join([*lines, "", legend])


def reasons(job: Job, budget: Budget, found: list[Option], tokens: int) -> list[str]:
    """Why the first of the options is recommended."""
    best, others = found[0], found[1:]
    layout, engine, layers = best.layout, best.engine, len(job.shape.layers)
    lines = [f"It needs {amount(best.memory.total)} of the {amount(USABLE * budget.device)} that are usable."]
    lines.append(policy_in_words(job, best.policy))
    if comparable := [other for other in others if other.needs_offload == best.needs_offload]:
        kind = (
            "fit"
            if best.needs_offload or len(comparable) == len(others)
            else "fit without offload or repeated attention"
        )
        lines.append(
            f"Of the {len(comparable) + 1} layouts that {kind}, it sends the fewest bytes among those within "
            f"{TIE - 1:.0%} of the fastest."
        )
    if (place := budget.engines.index(engine)) > 0:
        faster = budget.engines[place - 1]
        policy = replace(best.policy, keep_activations=0, offload_activations=layers * faster.offload_activations)
        if not budget.fits_device(needed := memory(job, layout, faster, policy, tokens)):
            lines.append(f"With {faster}, it would need {amount(needed.total)}.")
    if sizes := [size for size in budget.sizes if size < layout.size]:
        smaller = replace(budget, sizes=sizes, engines=[engine])
        *_, needed = least_memory(job, smaller, tokens, best.policy.keep_attention)
        if not budget.fits_device(needed):
            lines.append(f"A smaller group would need at least {amount(needed.total)} with {engine}.")
    if layout.size > job.per_node >= layout.head_degree > 1 and job.per_node % layout.head_degree == 0:
        lines.append("The all-to-all stays inside a node, and only keys and values cross the network.")
    if best.memory.host:
        host, media = (amount(size * job.ranks_per_node) for size in (best.memory.host, best.memory.media))
        purpose = (f", {media} of it for media" if engine.offloads else " for media") if best.memory.media else ""
        lines.append(f"Each node must have {host} of free memory{purpose}.")
    groups = job.devices // layout.size
    return [*lines, f"A step takes {groups} sequence{'s' if groups > 1 else ''}, or {groups * tokens:,} tokens."]


def policy_in_words(job: Job, policy: LayerMemoryPolicy) -> str:
    layers = len(job.shape.layers)
    recomputed = layers - policy.keep_activations
    if not recomputed:
        return f"All {layers} layers keep their activations, and none is recomputed."
    lines = f"{recomputed} of the {layers} layers are recomputed{' by tiles' if policy.tiled_layers else ''}"
    if policy.keep_attention < layers:
        lines += f", and only {policy.keep_attention} of them keep attention's output"
    return lines + (f". {policy.offload_activations} are offloaded." if policy.offload_activations else ".")


def attention_name(option: Option) -> str:
    return "sp_ulysses" if option.layout.sequence_degree == 1 else f"sp_{option.layout.fetch}"


def settings_section(job: Job, option: Option) -> dict[str, Any]:
    layout = option.layout
    section: dict[str, Any] = {
        "size": layout.size,
        "head_degree": layout.head_degree,
        "head_chunks": layout.head_chunks,
    }
    section |= option.policy.settings(len(job.shape.layers))
    if job.tile_tokens:
        section["tile_tokens"] = job.tile_tokens
    if job.deterministic:
        section["deterministic"] = True
    return section


def fsdp_recipe(job: Job, option: Option) -> dict[str, Any]:
    """Divided experts have no DeepSpeed configuration, so their settings go into a recipe of `finetune`."""
    return {SECTION: settings_section(job, option), "ep_size": job.ep_size}


def deepspeed_config(job: Job, option: Option) -> dict[str, Any]:
    return {SECTION: settings_section(job, option), **zero_config(option.engine.zero, option.engine.offload_states)}
