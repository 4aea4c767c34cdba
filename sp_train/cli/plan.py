"""`sp-train plan`: which layouts fit a model, a length and a cluster, predicted from the model's config alone."""

import argparse
import json
import re
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from sp_train.comm.device import current_device
from sp_train.errors import SequenceParallelError
from sp_train.planning import report
from sp_train.planning.experts import check_ep_size
from sp_train.planning.job import Job, Savings
from sp_train.planning.rehearsal import play
from sp_train.planning.rehearsal import report as rehearsal_report
from sp_train.planning.rehearsal.kernels import REHEARSED
from sp_train.planning.search import STEP, USABLE, Budget, Option, leanest, longest, micro_batch_tokens, options
from sp_train.planning.shape import read_model_config, shape_of
from sp_train.planning.sharding import verified
from sp_train.settings import Settings

ELEMENT_SIZES = {"bf16": 2, "fp16": 2, "fp32": 4}
KERNELS = [name for name in REHEARSED if name != "torch_cpu"]
OFFLOADS = {"none": (False, False), "activations": (True, False), "states": (False, True), "both": (True, True)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, a config.json or a hub name; no weights are read")
    add("--tokens", type=_quantity, help="of one sequence, as 131072, 128K or 1M; by default, the most that fit")
    add("--devices", type=_count, required=True, help="in the whole job")
    add("--memory", type=_bytes, required=True, help="of one device, as 80GB")
    add("--per-node", type=_count, default=8, help="devices in a node (default: 8)")
    add("--host-memory", type=_bytes, help="of one node, for offload and media (default: enough)")
    add("--size", type=_count, help="ranks that share a sequence (default: try all)")
    add("--zero", type=int, choices=range(4), help="the ZeRO stage (default: 2 if it fits, or else 3)")
    add("--ep-size", type=_count, default=1, help="ranks that divide the experts, under FSDP2 and not ZeRO")
    add("--offload", choices=OFFLOADS, help="what to keep in host memory (default: as little as fits)")
    add("--lora-rank", type=_count, help="train LoRA of this rank on the language model's linear layers")
    add("--freeze-vision", action="store_true", help="do not train the vision tower")
    add("--media-share", type=_share, default=1.0, help="of the tokens, from images and video (default: 1)")
    add("--reference", action="store_true", help="hold and run a frozen reference model too, as DPO does")
    add("--deterministic", action="store_true", help="plan for a backward that gives the same bits in every run")
    add("--dtype", choices=ELEMENT_SIZES, help="of weights and activations (default: bf16, or fp32 with --cpu)")
    add("--kernel", choices=KERNELS, default="cudnn", help="the attention kernel to plan for (default: cudnn)")
    add("--cpu", action="store_true", help="plan for CPU ranks")
    add("--rehearse", action="store_true", help="then play the busiest rank at full size, on meta tensors and a device")
    add("--output", type=Path, default=Path("deepspeed-plan.json"), help="the DeepSpeed JSON (default: %(default)s)")
    add("--json", action="store_true", help="print the findings as JSON")
    add("--trust-remote-code", action="store_true", help="run the model's own code from the hub")


def run(args: argparse.Namespace) -> int:
    budget = _budget(args)
    if args.output.resolve() in (Path(args.model).resolve(), Path(args.model, "config.json").resolve()):
        raise SequenceParallelError(f"--output {args.output} would overwrite the model's config. Pass another path.")
    job = _job(args)
    tokens, budget, notes = (args.tokens, budget, []) if args.tokens else _longest(job, budget)
    found = options(job, budget, tokens)
    if not found:
        raise SequenceParallelError(_why_nothing_fits(job, budget, tokens))
    best, divided = found[0], job.ep_size > 1
    config = (report.fsdp_recipe if divided else report.deepspeed_config)(job, best)
    try:
        args.output.parent.mkdir(parents=True, exist_ok=True)
        args.output.write_text(json.dumps(config, indent=2) + "\n")
    except OSError as error:
        raise SequenceParallelError(f"Cannot write {args.output}: {error}. Pass another --output.") from error

    if tokens > (positions := getattr(job.shape.config.get_text_config(), "max_position_embeddings", None) or tokens):
        notes.append(f"The model is made for {positions:,} positions. Text beyond that needs rotary scaling.")
    attention, reasons = report.attention_name(best), report.reasons(job, budget, found, tokens)
    most = micro_batch_tokens(job, budget, best, tokens)
    if args.json:
        findings = {"predicted": True, "tokens": tokens, "attention": attention}
        findings |= {
            "recipe" if divided else "deepspeed": config,
            "micro_batch_tokens": most,
            "reasons": reasons,
            "notes": notes,
            "options": list(map(_plain, found)),
        }
        if args.rehearse:
            findings["rehearsal"] = _rehearse(job, best, tokens, show=lambda lines: None)
        print(json.dumps(findings))
        return 0
    print(report.describe(job, budget), *notes, sep="\n")
    print(f"\nPredictions, not measurements, for {tokens:,} tokens:\n\n{report.table(found, budget)}\n")
    print(f"Recommended: groups of {best.layout.size}, as {best.layout}, with {best.savings}.", *reasons, sep="\n  ")
    flags = f"--micro-batch-tokens {most}"
    flags += f" --lora-rank {job.lora_rank}" * bool(job.lora_rank) + " --freeze-vision" * job.freeze_vision
    use = "Run" if divided else f'Use it with attn_implementation="{attention}" and gradient checkpointing, or run'
    print(f"\nWrote {args.output}. {use}")
    print(f"  sp-train finetune {'--deepspeed ' * (not divided)}{args.output} --attention {attention} {flags} ...")
    if args.rehearse:
        _rehearse(job, best, tokens, show=lambda lines: print("", *lines, sep="\n", flush=True))
    return 0


def _rehearse(job: Job, option: Option, tokens: int, show: Callable[[list[str]], None]) -> dict[str, Any]:
    """Each part is shown as it ends, since a step on a device may take minutes."""
    device = torch.device("cpu") if job.cpu else current_device()
    measures = job.cpu or device.type != "cpu"
    if job.ep_size > 1:
        show(["The rehearsal plays the experts undivided, and leaves out the tokens that are sent to them."])
    try:
        counts = play.count(job, option, tokens)
    except play.CannotRehearseError as error:
        if not measures:
            fix = "Rehearse it on an accelerator, or leave out --rehearse."
            raise play.CannotRehearseError(f"{error}. {fix}") from error
        show([f"{error}."])
        findings: dict[str, Any] = {"error": str(error)}
    else:
        show(rehearsal_report.counted(option, counts))
        findings = rehearsal_report.plain(option, counts)
    if measures:
        measurement = play.measure(job, option, tokens, device)
        show(rehearsal_report.measured(measurement, str(device)))
        findings["measured"] = asdict(measurement)
    return findings


def _job(args: argparse.Namespace) -> Job:
    shape = shape_of(read_model_config(args.model, args.trust_remote_code), args.trust_remote_code)
    if args.freeze_vision and shape.tower is None:
        raise SequenceParallelError(f"{args.model} has no vision tower to freeze. Leave out --freeze-vision.")
    if args.ep_size > 1:
        check_ep_size(shape, args.ep_size, args.devices)
    return Job(
        verified(shape),
        args.devices,
        args.per_node,
        args.cpu,
        element_size=ELEMENT_SIZES[args.dtype or ("fp32" if args.cpu else "bf16")],
        lora_rank=args.lora_rank,
        freeze_vision=args.freeze_vision,
        media_share=args.media_share,
        reference=args.reference,
        deterministic=args.deterministic,
        kernel="torch_cpu" if args.cpu else args.kernel,
        ep_size=args.ep_size,
    )


def _budget(args: argparse.Namespace) -> Budget:
    if args.size:
        Settings(size=args.size).group_size(args.devices, "with --size")
    sizes = [args.size] if args.size else [size for size in range(1, args.devices + 1) if args.devices % size == 0]
    if args.cpu and args.offload not in (None, "none"):
        raise SequenceParallelError("CPU ranks hold everything in host memory already. Leave out --offload.")
    offloads = [OFFLOADS[args.offload or "none"]] if args.offload or args.cpu else OFFLOADS.values()
    stages = (2, 3) if args.zero is None else (args.zero,)
    savings = [Savings(stage, *offload) for offload in offloads for stage in stages if stage or not offload[1]]
    if args.ep_size > 1:
        if args.zero is not None or args.lora_rank or args.offload in ("states", "both"):
            raise SequenceParallelError(
                "--ep-size trains all weights under FSDP2, on the devices. Leave out --zero, --lora-rank and any "
                "offload of states."
            )
        savings = [Savings(3, activations, fsdp=True) for activations, states in offloads if not states]
    if not savings:
        raise SequenceParallelError("DeepSpeed offloads states from ZeRO-1 on. Raise --zero, or change --offload.")
    return Budget(args.memory, args.host_memory, sizes, savings, offloads_every_layer=bool(args.offload))


def _longest(job: Job, budget: Budget) -> tuple[int, Budget, list[str]]:
    """The longest context with the least offload that lets anything fit, that budget, and what more would give."""
    tokens, least, notes = 0, budget, []
    for name, kind in OFFLOADS.items():
        narrowed = replace(
            budget, savings=[s for s in budget.savings if (s.offload_activations, s.offload_states) == kind]
        )
        most = longest(job, narrowed)
        if most and not tokens:
            tokens, least, notes = most, narrowed, [f"\nThe longest context that fits is {most:,} tokens."]
        elif most > tokens:
            notes.append(f"With --offload {name}, it is {most:,}.")
    return tokens or STEP, least, notes


def _why_nothing_fits(job: Job, budget: Budget, tokens: int) -> str:
    layout, savings, needed = leanest(job, budget, tokens)
    most = longest(job, budget)
    fixes = [f"--tokens {most}, the most that fit"] * bool(most) + ["more --devices"]
    fixes += ["more --host-memory"] * (needed.total <= USABLE * budget.device)
    fixes += ["--lora-rank"] * (not job.lora_rank and job.ep_size == 1)
    fixes += ["--freeze-vision"] * bool(job.shape.tower and job.trains_tower)
    host = f", and {report.amount(needed.host * job.node_ranks)} on each host" * bool(needed.host)
    return (
        f"No layout is predicted to fit {tokens:,} tokens. The leanest, {layout} with {savings}, needs "
        f"{report.amount(needed.total)} of the usable {report.amount(USABLE * budget.device)}{host}. "
        f"Try {'; '.join(fixes)}."
    )


def _plain(option: Option) -> dict[str, object]:
    needed = asdict(option.memory) | {"working": option.memory.working}
    chosen = {name: asdict(getattr(option, name)) for name in ("layout", "savings", "mix")}
    return chosen | asdict(option.speed) | {"memory": needed, "size": option.layout.size, "total": option.memory.total}


def _quantity(text: str) -> int:
    """K, M, G and T are powers of 1024, as they are in context lengths and on devices' data sheets."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT]?)", re.sub(r"[_,](?=\d{3})", "", text.strip().upper()))
    value = int(float(found[1]) * 1024 ** " KMGT".index(found[2] or " ")) if found else 0
    if value < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0, such as 4096, 128K or 1.5M")
    return value


def _bytes(text: str) -> int:
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)? ?[MGT])(I?B)?", text.strip().upper())):
        raise argparse.ArgumentTypeError(f"{text!r} is not an amount of memory with its unit, such as 80GB")
    return _quantity(found[1])


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _share(text: str) -> float:
    if not re.fullmatch(r"0?\.\d+|0|1(\.0*)?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a share from 0 to 1")
    return float(text)
