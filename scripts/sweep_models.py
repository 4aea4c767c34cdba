"""Judges every causal and image-text model type of the installed transformers on two ranks, for docs/models.md.

    nice python scripts/sweep_models.py                  # every type that has no result yet
    nice python scripts/sweep_models.py gpt2 falcon      # these, again; the table keeps the others

Each type is shrunk and handed to `sp_train.parallelize`. Whatever that accepts is then judged by model_judge.py.
The exit status is 1 if any type is wrong.
"""

import argparse
import gc
import json
import logging
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", CUDA_VISIBLE_DEVICES="")
sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
import torch._dynamo
import torch.distributed as dist
import transformers
from transformers import AutoConfig

import sp_train
import sp_train.trainers.trainer  # what `enable` imports: once here, and not in every rank
from scripts.model_judge import TYPES, judge, model_class
from scripts.model_table import UNJUDGED, WRONG, Entry, entry_of, read_table, with_table
from sp_train.compat.copies import from_config, ties_by_position
from sp_train.models.parts import find_parts
from sp_train.verify.admission import adapter_for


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
    logging.getLogger("sp_train").setLevel(logging.ERROR)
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
    entries = {name: entries.get(name, Entry(UNJUDGED)) for name in TYPES}
    args.docs.write_text(with_table(page, entries, transformers.__version__))
    return int(any(entry.verdict == WRONG for entry in entries.values()))


if __name__ == "__main__":
    sys.exit(main())
