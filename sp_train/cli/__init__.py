"""The `sp-train` command. Each subcommand is a module here, with `add_arguments(parser)` and `run(args) -> int`."""

import argparse
import importlib
import logging
import re
import sys
from collections.abc import Sequence

from sp_train.compat.versions import too_old
from sp_train.errors import SequenceParallelError, suggest

COMMANDS = {
    "finetune": "fine-tune a model on conversations, across ranks",
    "evaluate": "answer held-out questions, and score the answers",
    "merge": "fold an adapter into its base model",
    "data": "check a data set before a run",
    "verify": "compare a sharded model with the plain one, in loss and gradients",
    "plan": "predict whether a recipe fits, or which layouts fit a model",
    "doctor": "check this machine's kernel and collectives",
}


def main(argv: Sequence[str] | None = None) -> int:
    # The deepspeed launcher puts --local_rank=N before our arguments, and exports LOCAL_RANK as well.
    words = [word for word in (sys.argv[1:] if argv is None else argv) if not word.startswith("--local_rank=")]
    parser = argparse.ArgumentParser(prog="sp-train", description="Train on sequences too long for one device.")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if words[:1] == [name]:  # import only the command that runs
            if name != "doctor" and (reason := too_old()):  # before that import fails
                parser.exit(1, f"sp-train {name}: {reason}\n")
            command = importlib.import_module(f"{__name__}.{name}")
            command.add_arguments(subparser)
    args, unknown = parser.parse_known_args(words)
    if unknown:
        subparser = subparsers.choices[args.command]
        flags = re.findall(r"--[\w-]+", subparser.format_usage())
        subparser.error(f"unknown argument {unknown[0]}.{suggest(unknown[0].partition('=')[0], flags)}")

    logging.basicConfig(format="%(name)s: %(message)s")
    logging.getLogger("sp_train").setLevel(logging.INFO)
    try:
        return command.run(args)
    except SequenceParallelError as error:
        print(f"sp-train {args.command}: {error}", file=sys.stderr)
        return 1
