"""Measures sp_train against DeepSpeed's Ulysses and ringmaster, in speed and memory. It starts its own ranks.

    python scripts/benchmark.py                   # everything: two CPU ranks, or every GPU of this machine
    python scripts/benchmark.py memory padded     # some rows

It prints Markdown, and writes JSON and a plot. It fails if a row fails or the contenders disagree.
docs/benchmarks.md describes the rows.
"""

import argparse
import gc
import json
import os
import platform
import re
import sys
import tempfile
from contextlib import suppress
from dataclasses import asdict, replace
from importlib import metadata
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1")  # before torch loads
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
sys.path.insert(1, str(Path(__file__).resolve().parents[1]))  # so that a checkout runs without being installed

import torch
import torch.distributed as dist
import torch.multiprocessing as multiprocessing
from bench import report
from bench.comparing import Setup
from bench.contenders import absence, peers
from bench.meters import CLOCKS
from bench.registry import NEED_SEVERAL_RANKS, ON_DOUBLED_RANKS, ROWS
from bench.workloads import SCALES

from sp_train.comm.device import device_type
from sp_train.compat.transformers import ATTENTION_NAMES


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)} (default: all)")
    add("--cpu", action="store_true", help="use CPU ranks, even if there is an accelerator")
    add("--ranks", type=int, help="by default 2 on a CPU, or else every device")
    add("--tokens", type=int, help="real tokens for each rank (default: 4096 on a CPU, or else 16384)")
    add("--rounds", type=int, help="timed runs of each contender, after one to warm up (default: 7)")
    add("--attention", choices=ATTENTION_NAMES, default="sp_auto")
    add("--clock", choices=CLOCKS, default="wall", help="cpu: leave out waiting, as a guide on a busy machine")
    add("--profile", action="store_true", help="also print where each contender spends its time")
    add("--smoke", action="store_true", help="tiny sizes, only to see that it runs")
    add("--output", type=Path, default=Path("outputs/benchmark"), help="a folder (default: %(default)s)")
    args = parser.parse_args()
    if unknown := [row for row in args.rows if row not in ROWS]:
        parser.error(f"there is no row {unknown[0]!r}. The rows are {', '.join(ROWS)}.")
    if any(value is not None and value < 1 for value in (args.ranks, args.rounds)):
        parser.error("--ranks and --rounds must be above 0.")
    if args.tokens is not None and (args.tokens < 1 or args.tokens % 64):
        parser.error("--tokens must be a multiple of 64.")
    args.kind = "cpu" if args.cpu else device_type()
    args.devices = None if args.kind == "cpu" else torch.get_device_module(args.kind).device_count()
    args.ranks = args.ranks or args.devices or 2
    if args.devices and args.ranks > args.devices:
        parser.error(f"--ranks {args.ranks} is more than this machine's {args.devices} device(s).")
    return args


def make_setup(args):
    cpu = args.kind == "cpu"
    scale = SCALES["smoke" if args.smoke else "cpu" if cpu else "accelerator"]
    return Setup(
        scale=replace(scale, tokens=args.tokens or scale.tokens),
        ranks=args.ranks,
        device=torch.device(args.kind),
        dtype=torch.float32 if cpu else torch.bfloat16,
        attention=args.attention,
        rounds=args.rounds or (1 if args.smoke else 7),
        clock=args.clock,
        profile=args.profile,
    )


def work(rank, setup, names, folder):
    """One rank. Rank 0 leaves a file for each finished row, so that a later failure loses nothing."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(setup.ranks), LOCAL_SIZE=str(setup.ranks))
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # the libraries' chatter stays out of the Markdown
    if setup.device.type != "cpu":
        torch.get_device_module(setup.device).set_device(rank)
        setup = replace(setup, device=torch.device(setup.device.type, rank))
    backend = dist.get_default_backend_for_device(setup.device)
    dist.init_process_group(backend, (folder / "store").as_uri(), rank=rank, world_size=setup.ranks)
    for name in names:
        if rank == 0:
            print(f"Running {name} on {setup.ranks} rank(s)", flush=True)
        figures = [asdict(figure) | {"row": name} for figure in ROWS[name](setup)]
        gc.collect()
        if rank == 0:
            (folder / name).write_text(json.dumps(figures))
    dist.destroy_process_group()


def launch(setup, names, results):
    """Runs the rows on fresh ranks. If one fails, the rest get new ranks."""
    while names:
        with tempfile.TemporaryDirectory() as temporary:
            folder, failure = Path(temporary), ""
            method = "fork" if setup.device.type == "cpu" and sys.platform == "linux" else "spawn"
            try:
                multiprocessing.start_processes(work, (setup, names, folder), setup.ranks, start_method=method)
            except (multiprocessing.ProcessRaisedException, multiprocessing.ProcessExitedException) as error:
                print(error, file=sys.stderr)
                failure = [str(error).strip(), *re.findall(r"^[\w.]*Error: .{,200}", str(error), re.MULTILINE)][-1]
            finished = [name for name in names if (folder / name).exists()]
            results["figures"] += [figure for name in finished for figure in json.loads((folder / name).read_text())]
        names = names[len(finished) :]
        if names:
            results["failed"][names.pop(0)] = failure


def describe(setup):
    if setup.device.type == "cpu":
        names = []
        with suppress(OSError):
            lines = Path("/proc/cpuinfo").read_text().splitlines()
            names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
        hardware = f"of one thread on {names[0] if names else platform.machine()} ({os.cpu_count()} cores)"
    else:
        hardware = f"on {torch.get_device_module(setup.device).get_device_name(0)}"
    versions = []
    for package in ("torch", "transformers", "deepspeed", "axolotl-ringmaster"):
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    clock = "CPU time" if setup.clock == "cpu" else "wall-clock time"
    return (
        f"{setup.ranks} rank(s) {hardware}, {str(setup.dtype).removeprefix('torch.')}, {setup.tokens:,} tokens; "
        f"median {clock} of {setup.rounds} interleaved run(s); {', '.join(versions)}."
    )


def main():
    args = parse_arguments()
    setup = make_setup(args)
    args.output.mkdir(parents=True, exist_ok=True)
    names = [name for name in ROWS if name in args.rows or not args.rows]
    # The flat-memory rows double the ranks if there are devices for that, and otherwise halve them.
    doubled = 2 * setup.ranks if not args.devices or 2 * setup.ranks <= args.devices else setup.ranks // 2 * 2
    ranks = {name: doubled if name in ON_DOUBLED_RANKS else setup.ranks for name in names}
    results = {
        "machine": describe(setup),
        "scale": asdict(setup.scale),
        "figures": [],
        "absent": {name: reason for name in peers(setup.ranks) if (reason := absence(name))},
        "skipped": {name: "needs two ranks" for name in names if name in NEED_SEVERAL_RANKS and ranks[name] < 2},
        "failed": {},
    }
    for count in dict.fromkeys(ranks.values()):
        chosen = [name for name in names if ranks[name] == count and name not in results["skipped"]]
        # The process groups that a row leaves behind would slow the next. A smoke run saves the time of starting.
        for rows in [chosen] if args.smoke else [[name] for name in chosen]:
            launch(replace(setup, ranks=count), rows, results)

    markdown = report.markdown(results)
    print(markdown)
    (args.output / "results.md").write_text(markdown + "\n")
    (args.output / "results.json").write_text(json.dumps(results, indent=2) + "\n")
    try:
        report.plot(results, args.output / "results.png")
    except ModuleNotFoundError as error:
        print(f"No plot: {error}", file=sys.stderr)
    return int(bool(results["failed"] or report.disagreements(results)))


if __name__ == "__main__":
    sys.exit(main())
