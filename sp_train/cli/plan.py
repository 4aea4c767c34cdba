"""`sp-train plan`: whether a recipe fits a cluster, or which layouts fit a model and a length. No weights are read."""

import argparse
import json
import re
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from sp_train.cli import plan_recipe
from sp_train.cli.recipe import add_recipe_arguments, is_recipe, recipe_from
from sp_train.comm.device import current_device, device_type
from sp_train.errors import SequenceParallelError
from sp_train.finetune.recipe import Recipe
from sp_train.models.loading.overrides import overridden
from sp_train.planning import report
from sp_train.planning.experts import check_ep_size
from sp_train.planning.findings import Findings
from sp_train.planning.job import Job, ZeroOptions
from sp_train.planning.rehearsal import play
from sp_train.planning.rehearsal import report as rehearsal_report
from sp_train.planning.rehearsal.kernels import REHEARSED
from sp_train.planning.search import STEP, USABLE, Budget, Option, least_memory, longest, options
from sp_train.planning.shape import read_model_config, shape_of
from sp_train.planning.sharding import verified
from sp_train.settings import Settings

ELEMENT_SIZES = {"bf16": 2, "fp16": 2, "fp32": 4}
KERNELS = [name for name in REHEARSED if name != "torch_cpu"]
OUTPUT = Path("deepspeed-plan.json")
OFFLOADS = {"none": (False, False), "activations": (True, False), "states": (False, True), "both": (True, True)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("subject", metavar="RECIPE|MODEL", help="a recipe of finetune, or a model's folder, config.json or hub name")
    add("--devices", type=_count, required=True, help="in the whole job")
    add("--memory", type=_bytes, required=True, help="of one device, as 80GB")
    add("--tokens", type=_quantity, help="of a sequence, as 128K or 1M (default: a recipe's, or the most that fit)")
    add("--per-node", type=_count, default=8, help="devices in a node (default: 8)")
    add("--host-memory", type=_bytes, help="of one node, for offload and media (default: enough)")
    add("--size", type=_count, help="ranks that share a sequence (default: try all)")
    add("--zero", type=int, choices=range(4), help="the ZeRO stage to recommend (default: 2 if it fits, or else 3)")
    add("--offload", choices=OFFLOADS, help="what to keep in host memory (default: as little as fits)")
    add("--media-share", type=_share, help="of the tokens, from images and video (default: 1, if there are any)")
    add("--reference", action="store_true", help="hold and run a frozen reference model too, as DPO does")
    add("--deterministic", action="store_true", help="plan for a backward that gives the same bits in every run")
    add("--dtype", choices=ELEMENT_SIZES, help="of weights and activations (default: bf16, or fp32 with --cpu)")
    add("--kernel", choices=KERNELS, help="for attention; ascend plans for NPUs (default: cudnn, or ascend on one)")
    add("--cpu", action="store_true", help="plan for CPU ranks")
    add("--rehearse", action="store_true", help="then play the busiest rank at full size, on meta tensors and a device")
    add("--output", type=Path, help=f"the DeepSpeed JSON to write (default: {OUTPUT}, and none for a recipe)")
    add("--json", action="store_true", help="print the findings as JSON")
    add_recipe_arguments(parser)


def run(args: argparse.Namespace) -> int:
    """With a recipe, the status is 1 if that very job is not predicted to fit."""
    path = args.subject if is_recipe(args.subject) else None
    recipe = recipe_from(path, args, needs=("model",), model=None if path else args.subject, size=args.size)
    budget, output = _budget(args, recipe), args.output or (None if path else OUTPUT)
    inputs = Path(args.subject), Path(recipe.model), Path(recipe.model, "config.json")
    if output and output.resolve() in map(Path.resolve, inputs):
        raise SequenceParallelError(
            f"--output {output} would overwrite the recipe or the model's config. Pass another."
        )
    job, tokens, notes = _job(args, recipe), args.tokens, []
    if path and not tokens:
        tokens, has_media, origin = plan_recipe.longest_micro_batch(recipe)
        job = replace(job, media_share=job.media_share * has_media)
        notes.append(f"Length   {tokens:,} tokens in a micro-batch, by {origin}")
    elif not tokens:
        tokens, budget, notes = _longest(job, budget)
    if tokens > (positions := getattr(job.shape.config.get_text_config(), "max_position_embeddings", None) or tokens):
        notes.append(f"The model is made for {positions:,} positions. Text beyond that needs rotary scaling.")

    own = plan_recipe.option_of(recipe, job, tokens, budget.device) if path else None
    found = []
    if own:
        # Memory that is left over is a margin. And another size would change the batch, so that is the last resort.
        budget = replace(budget, keeps_activations=False)
        found = options(job, replace(budget, sizes=[own.layout.size]), tokens)
    found = found or options(job, budget, tokens)
    if not found:
        raise SequenceParallelError(_why_nothing_fits(job, budget, tokens))
    findings = Findings(job, budget, tokens, found, notes, own)
    if output:
        _write(output, findings.config)
    if not args.json:
        print(*findings.in_words(output), sep="\n")
    rehearsal = _rehearse(job, own or found[0], tokens, quietly=args.json) if args.rehearse else None
    if args.json:
        print(json.dumps(findings.for_json() | ({"rehearsal": rehearsal} if rehearsal else {})))
    return int(own is not None and not budget.admits(job, own.memory))


def _write(path: Path, config: dict[str, Any]) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(config, indent=2) + "\n")
    except OSError as error:
        raise SequenceParallelError(f"Cannot write {path}: {error}. Pass another --output.") from error


def _rehearse(job: Job, option: Option, tokens: int, quietly: bool) -> dict[str, Any]:
    """Each part is shown as it ends, since a step on a device may take minutes."""

    def show(lines: list[str]) -> None:
        if not quietly:
            print("", *lines, sep="\n", flush=True)

    device = torch.device("cpu") if job.cpu else current_device()
    measures = job.cpu or device.type != "cpu"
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


def _job(args: argparse.Namespace, recipe: Recipe) -> Job:
    recipe.register_adapters()
    base, lora = plan_recipe.base_and_lora(recipe)
    config = overridden(read_model_config(base, recipe.trust_remote_code), recipe.config_overrides)
    shape, settings = shape_of(config, recipe.trust_remote_code), plan_recipe.settings_of(recipe)
    if recipe.freezes_tower and shape.tower is None:
        raise SequenceParallelError(f"{recipe.model} has no vision tower to freeze. Leave out --freeze-vision.")
    if recipe.ep_size > 1:
        check_ep_size(shape, recipe.ep_size, args.devices)
    usual = "ascend" if device_type() == "npu" else "cudnn"
    kernel = args.kernel or (settings.kernel if settings.kernel in KERNELS else usual)
    half = recipe.training.get("bf16", not args.cpu) or recipe.training.get("fp16")
    return Job(
        verified(shape),
        args.devices,
        args.per_node,
        args.cpu,
        element_size=ELEMENT_SIZES[args.dtype or ("bf16" if half else "fp32")],
        lora_rank=lora["r"] if lora else None,
        lora_options=lora or {},
        quantized=recipe.qlora is not None,
        freeze_vision=recipe.freezes_tower,
        freeze_language_model="language_model" in recipe.freeze,
        media_share=1.0 if args.media_share is None else args.media_share,
        reference=args.reference or recipe.dpo is not None,
        deterministic=args.deterministic or settings.deterministic,
        gpu_kernel=kernel,
        compiles=settings.compiles("cpu" if args.cpu else REHEARSED[kernel].device_type),
        tile_tokens=settings.tile_tokens,
        ep_size=recipe.ep_size,
    )


def _budget(args: argparse.Namespace, recipe: Recipe) -> Budget:
    if recipe.size:
        Settings(size=recipe.size).group_size(args.devices, "with --size")
    sizes = [args.size] if args.size else [size for size in range(1, args.devices + 1) if args.devices % size == 0]
    if args.cpu and args.offload not in (None, "none"):
        raise SequenceParallelError("CPU ranks hold everything in host memory already. Leave out --offload.")
    offloads = [OFFLOADS[args.offload or "none"]] if args.offload or args.cpu else OFFLOADS.values()
    stages = (2, 3) if args.zero is None else (args.zero,)
    engines = [ZeroOptions(stage, *offload) for offload in offloads for stage in stages if stage or not offload[1]]
    if recipe.ep_size > 1:
        if args.zero is not None or args.offload in ("states", "both"):
            raise SequenceParallelError(
                "--ep-size keeps the states on the devices, under FSDP2. Leave out --zero and any offload of states."
            )
        engines = [ZeroOptions(3, activations, fsdp=True) for activations, states in offloads if not states]
    if not engines:
        raise SequenceParallelError("DeepSpeed offloads states from ZeRO-1 on. Raise --zero, or change --offload.")
    return Budget(args.memory, args.host_memory, sizes, engines, offloads_every_layer=bool(args.offload))


def _longest(job: Job, budget: Budget) -> tuple[int, Budget, list[str]]:
    """The longest context with the least offload that lets anything fit, that budget, and what more would give."""
    tokens, least, notes = 0, budget, []
    for name, kind in OFFLOADS.items():
        narrowed = replace(
            budget, engines=[s for s in budget.engines if (s.offload_activations, s.offload_states) == kind]
        )
        most = longest(job, narrowed)
        if most and not tokens:
            tokens, least, notes = most, narrowed, [f"\nThe longest context that fits is {most:,} tokens."]
        elif most > tokens:
            notes.append(f"With --offload {name}, it is {most:,}.")
    return tokens or STEP, least, notes


def _why_nothing_fits(job: Job, budget: Budget, tokens: int) -> str:
    layout, engine, needed = least_memory(job, budget, tokens)
    most = longest(job, budget)
    would_help = {
        f"--tokens {most}, the most that fit": most > 0,
        "more --devices": True,
        "more --host-memory": needed.total <= USABLE * budget.device,
        "--lora-rank": not job.lora_rank,
        "--freeze-vision": job.shape.tower is not None and job.trains_tower,
    }
    fixes = [fix for fix, helps in would_help.items() if helps]
    host = f", and {report.amount(needed.host * job.ranks_per_node)} on each host" if needed.host else ""
    return (
        f"No layout is predicted to fit {tokens:,} tokens. The smallest, {layout} with {engine}, needs "
        f"{report.amount(needed.total)} of the usable {report.amount(USABLE * budget.device)}{host}. "
        f"Try {'; '.join(fixes)}."
    )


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
