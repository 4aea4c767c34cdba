"""`sp-train verify`: a sharded model against the plain one, in loss and gradients, on ranks of its own."""

import argparse
import copy
import multiprocessing
import sys
import tempfile
import textwrap
from collections.abc import Iterator
from dataclasses import replace
from multiprocessing.connection import wait
from typing import Any

import torch
import torch.distributed as dist

import sp_train
from sp_train.cli.recipe import add_recipe_arguments, is_recipe, recipe_from
from sp_train.comm.device import backend_name, current_device, device_type
from sp_train.data import DataError, load_processor, prepare_data
from sp_train.errors import SequenceParallelError, UnsupportedModelError
from sp_train.finetune.recipe import Recipe
from sp_train.layout.cost import STRATEGIES
from sp_train.models.parts import trained_part

SAMPLES = 2  # of the data
LONGEST = 8192  # tokens of a recipe's sample that the plain model can still attend to densely


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "subject", metavar="MODEL|RECIPE", help="a model's name or folder, or a recipe; only the model's config is read"
    )
    add("--size", type=int, default=2, metavar="N", help="ranks to start (default: 2)")
    add("--strategy", choices=STRATEGIES, type=_bare, help="one strategy (default: ulysses, allgather and ring)")
    add("--data", metavar="FILE", help=f"compare on its first {SAMPLES} samples, alone, padded and packed")
    add("--weights", action="store_true", help="load the real weights, in fp32, in place of a shrunken random copy")
    add_recipe_arguments(parser)


def _bare(strategy: str) -> str:
    return strategy.removeprefix("sp_")


def run(args: argparse.Namespace) -> int:
    if args.size < 1:
        raise SequenceParallelError(f"--size {args.size} must be a whole number above 0.")
    _read_recipe(args)  # so that a mistake shows before the ranks start
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["sp_train.verify.admission", "transformers.trainer"])  # for all ranks
    with tempfile.TemporaryDirectory() as folder:
        ranks = [context.Process(target=_serve, args=(rank, f"{folder}/store", args)) for rank in range(args.size)]
        try:
            for process in ranks:
                process.start()
            # The first rank has the verdict. Another one ends with an error only if it has crashed.
            while ranks[0].exitcode is None and not any(process.exitcode for process in ranks):
                wait([process.sentinel for process in ranks if process.exitcode is None], timeout=1)
            return 0 if ranks[0].exitcode == 0 else 1
        finally:
            for process in filter(lambda process: process.is_alive(), ranks):
                process.kill()
                process.join()


def _read_recipe(args: argparse.Namespace) -> Recipe:
    path = args.subject if is_recipe(args.subject) else None
    return recipe_from(
        path, args, needs=("model",), model=None if path else args.subject, data=args.data and [args.data]
    )


def _serve(rank: int, store: str, args: argparse.Namespace) -> None:
    kind = device_type()
    accelerated = kind != "cpu" and getattr(torch, kind).device_count() >= args.size
    if accelerated:
        getattr(torch, kind).set_device(rank)
        torch.backends.cudnn.allow_tf32 = False
    torch.set_num_threads(max(1, torch.get_num_threads() // args.size))
    backend = backend_name() if accelerated else "gloo"
    dist.init_process_group(backend, store=dist.FileStore(store, args.size), rank=rank, world_size=args.size)
    try:
        status = verify(args)
    except SequenceParallelError as error:
        status = 1
        if rank == 0:
            print(f"sp-train verify: {error}", file=sys.stderr)
    sys.exit(status if rank == 0 else 0)


def verify(args: argparse.Namespace) -> int:
    """On every rank. The first one also runs the plain model, prints, and returns the exit status."""
    from sp_train.compat.copies import ties_by_position
    from sp_train.verify.diffusion import command as diffusion

    sp_train.enable()
    recipe = _read_recipe(args)
    recipe.register_adapters()
    if found := diffusion.find_model(recipe.model):
        return diffusion.verify(found, args.strategy and [args.strategy], weights=args.weights, data=args.data)
    with ties_by_position():
        return _compare(args, *_prepare(args, recipe))


def _compare(args: argparse.Namespace, model: Any, plain: Any, cases: list[Any]) -> int:
    from sp_train.verify.ranks import sharded_step
    from sp_train.verify.step import compare, rounding, take_step

    strategies = [args.strategy] if args.strategy else [name for name in STRATEGIES if name != "auto"]
    first, device, mismatches, compared = dist.get_rank() == 0, current_device(), 0, 0

    what = "the real weights" if args.weights else "a shrunken copy with random weights"
    _say(f"{type(model).__name__}: {what}, in fp32, on {dist.get_world_size()} {device.type} rank(s)\n")
    _say(f"{'case':22}{'strategy':11}{'plain loss':>12}{'sharded':>12}  worst gradient error")
    for case in cases:
        case = replace(case, batch=_on(device, case.batch), plain=_on(device, case.plain))
        # A model may remember a case, as dynamic rotary scaling does. So each gets a copy, if that is cheap.
        fresh = plain if args.weights else copy.deepcopy(plain)
        wanted = take_step(fresh.to(device), case.plain, case.checkpointed) if first else None
        for strategy in strategies:
            try:
                got = sharded_step(model.to(device), f"sp_{strategy}", case)
            except UnsupportedModelError as error:
                _say(f"{case.name:22}refused: {error}")
                break
            if wanted:
                difference, verdict = compare(got, wanted), "exact"
                if difference.worst > 1:
                    verdict = (
                        "within rounding"
                        if difference.worst <= rounding(plain.to(device), case, wanted)
                        else "MISMATCH"
                    )
                mismatches, compared = mismatches + (verdict == "MISMATCH"), compared + 1
                _say(
                    f"{case.name:22}{strategy:11}{wanted.loss:12.6f}{got.loss:12.6f}  "
                    f"{difference.gradient * 1e-5:.1e}  {verdict}  ({difference.parameter})"
                )
    _say(f"\n{mismatches} of {compared} differ." if mismatches or not compared else f"\nAll {compared} agree.")
    for line in _left_out(model, cases):
        _say(line)
    return 1 if mismatches or not compared else 0


def _say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def _left_out(model: Any, cases: list[Any]) -> Iterator[str]:
    from sp_train.models.sharding import sharding_of
    from sp_train.verify.verdict import inputs_beyond_text

    sharding = sharding_of(model)
    assert sharding is not None
    refused = [*sharding.adapter.refused_inputs, *([] if sharding.adapter.packing else ["packed batches"])]
    covered = {*refused, *(name for case in cases for name in case.batch)}
    if refused:
        yield f"Will be refused: {', '.join(refused)}."
    if untried := [name for name in inputs_beyond_text(type(model)) if name not in covered]:
        yield f"Accepted, but not tried here: {', '.join(untried)}."


def _prepare(args: argparse.Namespace, recipe: Recipe) -> tuple[Any, Any, list[Any]]:
    """The parallelized model, the plain one (on the first rank), and the cases."""
    from sp_train.compat.copies import from_config
    from sp_train.verify.cases import Sampler
    from sp_train.verify.step import shrink

    kind, config = _read_model(recipe)
    cases = _cases_of_data(args, recipe)
    if args.weights:

        def load(attention: str) -> Any:  # in eval mode, which keeps dropout out
            try:
                return kind.from_pretrained(
                    recipe.model,
                    config=copy.deepcopy(config),
                    dtype=torch.float32,
                    attn_implementation=attention,
                    use_kernels=False,
                )
            except OSError as error:
                raise SequenceParallelError(f"Cannot load the weights of {recipe.model}: {_one_line(error)}") from error

        model, plain = sp_train.parallelize(load("sp_auto")), load("eager") if dist.get_rank() == 0 else None
        drawn = [cases]
        if cases is None and plain is not None:
            sampler = Sampler(plain, unit=32)
            drawn = [sampler.text_cases() + sampler.media_cases()]
        dist.broadcast_object_list(drawn)
        return model, plain, drawn[0] or []

    with torch.device("meta"):
        real = from_config(kind, config, "sp_auto")
    sp_train.parallelize(real)  # for the verdict that a run would get
    try:
        small = shrink(kind, _read_model(recipe)[1], unit=12, seed=1, for_real_data=cases is not None)
    except Exception as error:
        raise SequenceParallelError(f"No shrunken copy of {recipe.model} runs ({error!r}). Pass --weights.") from error
    return sp_train.parallelize(small.twin("sp_auto")), small.model, cases or [case for case, _ in small.steps]


def _read_model(recipe: Recipe) -> tuple[Any, Any]:
    import transformers

    from sp_train.models.loading.overrides import overridden

    trust = {"trust_remote_code": recipe.trust_remote_code}
    try:
        config = trained_part(transformers.AutoConfig.from_pretrained(recipe.model, **trust))
        config = overridden(config, recipe.config_overrides) if recipe.config_overrides else config
        remote = getattr(config, "auto_map", {})
        if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING or "AutoModelForImageTextToText" in remote:
            auto = transformers.AutoModelForImageTextToText
        elif type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in remote:
            auto = transformers.AutoModelForCausalLM
        else:
            auto = transformers.AutoModel
        with torch.device("meta"):
            model = auto.from_config(config, attn_implementation="eager", **trust)
    except (OSError, ValueError, ImportError) as error:
        raise SequenceParallelError(f"Cannot read the model {recipe.model}: {_one_line(error)}") from error
    return type(model), model.config


def _one_line(error: Exception) -> str:
    """transformers goes on to list every class that it knows."""
    return textwrap.shorten(str(error).strip().partition("\n")[0], 240)


def _cases_of_data(args: argparse.Namespace, recipe: Recipe) -> list[Any] | None:
    """None for drawn cases. A recipe's own data may be on another machine, or too long for the plain model."""
    if args.data or not recipe.train_data:
        return list(_data_cases(recipe)) if args.data else None
    try:
        cases = list(_data_cases(recipe))
    except DataError as error:
        _say(f"Comparing on random batches, since the recipe's data cannot be used: {error}")
        return None
    if (tokens := max(case.plain["input_ids"].shape[1] for case in cases)) > LONGEST:
        _say(f"Comparing on random batches, since a sample has {tokens:,} tokens. Shorten it, as by --max-frames 4.")
        return None
    return cases


def _data_cases(recipe: Recipe) -> Iterator[Any]:
    from sp_train.verify.cases import Case

    processor = load_processor(recipe.model, trust_remote_code=recipe.trust_remote_code)
    options = recipe.data_options
    options = replace(options, streaming=True, pack=None, max_length=options.length_limit)
    data = prepare_data(recipe.train_data, processor, options)
    items = [item for _, item in zip(range(SAMPLES), data.dataset, strict=False)]  # type: ignore[arg-type]
    alone, padded = data.collator(items[:1]), data.collator(items)
    yield Case("first sample", alone, alone)
    if len(items) > 1:
        yield Case("padded, checkpointed", padded, padded, checkpointed=True)
        packed = data.collator([[row for item in items for row in item]])
        positions = torch.cat([torch.arange(length) for length in padded["attention_mask"].sum(1).tolist()])
        yield Case("packed", packed | {"position_ids": positions[None]}, padded)


def _on(device: torch.device, batch: dict[str, Any]) -> dict[str, Any]:
    return {key: value.to(device) if isinstance(value, torch.Tensor) else value for key, value in batch.items()}
