"""Compares a shrunken copy of each of diffusers' transformers on two ranks with the plain model.

    python scripts/sweep_diffusers.py [PATTERN]

Without a pattern of class names, it rewrites the table in docs/diffusion.md. It fails if a model is wrong.
"""

import inspect
import re
import sys
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path

import diffusers
import torch
import torch.distributed as dist
from diffusers.models import transformers

import sp_train
from sp_train.comm.failures import on_first_rank
from sp_train.verify.diffusion.admission import UNBUILT, verdict_on
from sp_train.verify.diffusion.command import EXACT, MISMATCH, WITHIN_ROUNDING, comparisons
from sp_train.verify.diffusion.shrink import shrink_transformer

PAGE = Path(__file__).parents[1] / "docs/diffusion.md"
BEGIN, END = "<!-- written by scripts/sweep_diffusers.py -->", "<!-- end -->"
ROWS = {
    "divided": "Exact",
    "undivided": "Exact, but the module in brackets needs all tokens on every rank",
    "refused": "Refused, for the module in brackets",
    "unbuilt": "Refused, since no small copy could be run",
    "wrong": "WRONG",
}


def judge(kind):
    """The model's row, and a note on it."""
    verdict = on_first_rank(partial(verdict_on, kind, {}))
    if verdict.refusal and UNBUILT in verdict.refusal:
        return "unbuilt", ""
    if verdict.refusal:
        module = re.search(r"\((\w+)\)", verdict.refusal)
        return "refused", module[1] if module else verdict.refusal
    found = {row.verdict for row in comparisons(shrink_transformer(kind, {}, seed=1, checkpointed=True), ["auto"])}
    if MISMATCH in found:
        return "wrong", ""
    notes = sorted({operation.partition(":")[0] for operation in verdict.undivided})
    return "undivided" if notes else "divided", ", ".join(notes + ([] if found == {EXACT} else [WITHIN_ROUNDING]))


def sweep(rank, store, pattern):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    sp_train.enable()
    table = defaultdict(list)
    for name, kind in sorted(vars(transformers).items()):
        if inspect.isclass(kind) and issubclass(kind, diffusers.ModelMixin) and re.search(pattern, name):
            row, note = judge(kind)
            short = re.sub(r"(?<=\w)(Transformer)?(\dD)?(Model)?$", "", name)
            table[row].append((name if short.startswith("Transformer") else short) + (f" ({note})" if note else ""))
            if rank == 0:
                print(f"{name}: {row} {note}", flush=True)
    if rank == 0 and not pattern:
        lines = [f"| Result in diffusers {diffusers.__version__} | Count | Models |", "|---|---|---|"]
        lines += [f"| {ROWS[row]} | {len(table[row])} | {', '.join(table[row])} |" for row in ROWS if table[row]]
        before, _, rest = PAGE.read_text(encoding="utf-8").partition(BEGIN)
        PAGE.write_text("\n".join([before + BEGIN, *lines, rest[rest.index(END) :]]), encoding="utf-8")
    dist.destroy_process_group()
    sys.exit(1 if table["wrong"] else 0)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            sweep, (f"{folder}/store", "".join(sys.argv[1:2])), 2, start_method="fork"
        )
