"""Judges every causal and image-text model type of the installed transformers on two ranks, for docs/models.md.

    nice python scripts/sweep_models.py                  # every type that has no result yet
    nice python scripts/sweep_models.py gpt2 falcon      # these, again; the table keeps the others

Each type is shrunk and handed to `sp_train.parallelize`. Whatever that accepts is then judged here, on other weights,
lengths, batches and strategies than its own check uses. The exit status is 1 if any type is wrong.
"""

import argparse
import gc
import json
import multiprocessing
import os
import re
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", CUDA_VISIBLE_DEVICES="")

import torch
import torch._dynamo
import torch.distributed as dist
import transformers
from model_configs import default_config
from model_table import EXACT, REFUSED, UNBUILT, WRONG, entry_of, read_table, with_table
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoConfig
from transformers.models.auto import modeling_auto

import sp_train
import sp_train.models.parallelize
import sp_train.trainers.trainer  # what `enable` imports: once here, and not in every rank
from sp_train.compat.copies import from_config, ties_by_position
from sp_train.models.families.tested import FAMILIES
from sp_train.models.parts import find_parts
from sp_train.models.sharding import sharding_of
from sp_train.verify.admission import adapter_for
from sp_train.verify.cases import Case, Sampler
from sp_train.verify.ranks import sharded_step
from sp_train.verify.step import build, compare, rounding, shrink, take_step
from sp_train.verify.verdict import inputs_beyond_text

SEEING = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
TYPES = sorted(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - SEEING.keys()) + sorted(SEEING)
UNIT, SEED = 12, 1


def further_cases(sampler):
    """Beyond the kinds that the check draws."""
    square = sampler.rows([sampler.text(64), sampler.text(40)], left=[1])  # as many tokens as many a head is wide
    square["labels"][:, :-9] = -100
    short = sampler.rows([sampler.text(3)])
    packed = sampler.packed("", [sampler.text(length) for length in (7, 31, 18)])
    del packed.batch["position_ids"]
    packed.batch.update(cu_seq_lens_q=torch.tensor([0, 7, 38, 56]), attention_mask=torch.ones(1, 56, dtype=torch.long))
    return [
        Case("labels at the end", square, square),
        Case("three tokens", short, short),
        Case("packed by lengths", packed.batch, packed.plain),
    ]


def structural_refusal(kind, model_type):
    """A model that is refused for what it is made of need not be able to run."""
    try:
        with torch.device("meta"):
            skeleton = from_config(kind, default_config(model_type), "eager")
        sp_train.models.parallelize.refuse_unsharded_parts(find_parts(skeleton), sp_train.Adapter())
    except Exception as error:
        return str(error) if isinstance(error, sp_train.UnsupportedModelError) else None


def model_class(model_type):
    config = transformers.CONFIG_MAPPING[model_type]
    sees = model_type in SEEING
    return (MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING if sees else MODEL_FOR_CAUSAL_LM_MAPPING)[config]


def prepare(model_type):
    """On the first rank: a result, or the small model's class and configuration and the plain model's steps."""
    kind = None
    try:
        kind, config = model_class(model_type), default_config(model_type)
        suspect = re.search(r"mamba|conv|ssm|recurrent|time_step|lstm", repr(config.get_text_config()))
        suspect = suspect or getattr(config, "is_encoder_decoder", False)
        if suspect and model_type not in FAMILIES and (why := structural_refusal(kind, model_type)):  # saves time
            return {"verdict": REFUSED, "why": why}, None
        small = shrink(kind, config, UNIT, SEED)
        further = further_cases(Sampler(small.model, UNIT, SEED + 1))
        steps = small.steps + [(case, take_step(small.model, case.plain)) for case in further]
        return None, (kind, small.config, steps)
    except Exception as error:
        if kind and (why := structural_refusal(kind, model_type)):
            return {"verdict": REFUSED, "why": why}, None
        return {"verdict": UNBUILT, "why": repr(error), "trace": traceback.format_exc()}, None


def takes_images(kind):
    return any(re.search("pixel|patches", name) for name in inputs_beyond_text(kind))


def judge(model_type, rank):
    sp_train.enable()
    result, prepared = prepare(model_type) if rank == 0 else (None, None)
    shared = [prepared and (*prepared[:2], [(case, None) for case, _ in prepared[2]])]
    dist.broadcast_object_list(shared)
    if shared[0] is None:
        return result
    kind, config, steps = prepared or shared[0]
    try:
        model = sp_train.parallelize(build(kind, config, "sp_ring", SEED))
    except sp_train.UnsupportedModelError as error:
        return {"verdict": REFUSED, "why": str(error)}

    errors, bounds, refused = {}, {}, []
    for index, (case, wanted) in enumerate(steps):
        try:
            got = sharded_step(model, ("sp_ring", "sp_ulysses")[index % 2], case)
        except sp_train.UnsupportedModelError:
            refused.append(case.name)
        else:
            errors[case.name] = compare(got, wanted).worst if wanted else 0.0
            if errors[case.name] > 1:
                bounds[case.name] = rounding(build(kind, config, "eager", SEED), case, wanted)
    adapter, worst = sharding_of(model).adapter, max(errors, key=errors.get)
    return {
        "verdict": EXACT if all(errors[name] <= bound for name, bound in bounds.items()) else WRONG,
        "rounding": bounds,
        "why": f"{worst}: {errors[worst]:.3g} times the bound",
        "lean": adapter.lean,
        "tiled": adapter.tiled_loss,
        "packing": "packed" in errors,
        "images": ("image" in errors or bool(adapter.media)) if takes_images(kind) else None,
        "errors": errors,
        "refused": refused,
    }


def serve(model_type, rank, store, pipe):
    try:
        dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
        with ties_by_position():
            result = judge(model_type, rank)
    except Exception as error:
        pipe.send({"verdict": WRONG, "why": repr(error), "trace": traceback.format_exc()})
    else:
        if rank == 0:
            pipe.send(result)
    time.sleep(3600)  # ended by the parent, so that the other rank never reports a lost connection instead


def sweep(model_type, limit):
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        pipes = [context.Pipe(duplex=False) for _ in range(2)]
        ranks = [context.Process(target=serve, args=(model_type, r, f"{folder}/store", pipes[r][1])) for r in range(2)]
        for process in ranks:
            process.start()
        ready = wait([ours for ours, _ in pipes] + [process.sentinel for process in ranks], limit)
        results = [ours.recv() for ours, _ in pipes if ours in ready]
        for process in ranks:
            process.kill()
            process.join()
    return results[0] if results else {"verdict": WRONG, "why": f"a rank died, or took over {limit} s"}


def work(types, taken, args):
    while True:
        with taken.get_lock():
            index, taken.value = taken.value, taken.value + 1
        if index >= len(types):
            return
        started = sum(os.times()[:4])  # on the CPU, with the ranks
        with suppress(Exception):  # imported once for both ranks, which report any error
            model_class(types[index])
        result = {"type": types[index], **sweep(types[index], args.limit)}
        seconds = sum(os.times()[:4]) - started
        print(f"{types[index]:28}{seconds:5.0f} s  {result['verdict']}: {result['why'][:260]}", flush=True)
        with args.results.open("a") as file:
            print(json.dumps(result), file=file)


def warm_up():
    """Imports all that a check needs, so that no forked rank has to."""
    sp_train.enable()
    config = AutoConfig.for_model("llava_next", text_config={"model_type": "granite", "num_hidden_layers": 2})
    with torch.device("meta"):
        adapter_for(find_parts(from_config(model_class("llava_next"), config, "sp_ring")))
    sp_train.disable()
    dist.destroy_process_group()
    gc.freeze()  # or every rank's first collection copies all that was imported


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", metavar="TYPE", help="judge these again")
    parser.add_argument("--results", type=Path, default=Path("build/sweep.jsonl"), help="kept, to resume from")
    parser.add_argument("--docs", type=Path, default=Path(__file__).parents[1] / "docs/models.md")
    parser.add_argument("--limit", type=float, default=300, help="seconds for each type")
    parser.add_argument("--jobs", type=int, default=1, help="types at a time")
    args = parser.parse_args()
    if unknown := sorted(set(args.types) - set(TYPES)):
        parser.error(f"{unknown[0]} is no causal or image-text model type")

    transformers.logging.set_verbosity_error()
    warm_up()
    args.results.parent.mkdir(parents=True, exist_ok=True)
    args.results.touch()

    def read():
        return {result["type"]: result for result in map(json.loads, args.results.read_text().splitlines())}

    context, done = multiprocessing.get_context("fork"), read()
    types, taken = args.types or [name for name in TYPES if name not in done], context.Value("i")
    jobs = [context.Process(target=work, args=(types, taken, args)) for _ in range(args.jobs)]
    for job in jobs:
        job.start()
    for job in jobs:
        job.join()

    page = args.docs.read_text()
    entries = read_table(page) | {name: entry_of(result) for name, result in read().items()}
    entries = {name: entry for name, entry in entries.items() if name in TYPES}
    args.docs.write_text(with_table(page, entries, transformers.__version__))
    return int(any(entry.verdict == WRONG for entry in entries.values()))


if __name__ == "__main__":
    sys.exit(main())
