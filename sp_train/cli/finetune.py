"""`sp-train finetune`: runs a recipe, and leaves in a way that ends every rank."""

import argparse
import logging
import os
import sys
import traceback
import warnings
from typing import NoReturn

import torch.distributed as dist

from sp_train.cli.recipe import add_recipe_arguments, recipe_from
from sp_train.errors import SequenceParallelError
from sp_train.hangs.watchdog import HangError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", nargs="?", metavar="RECIPE.yaml", help="settings, which the flags override")
    earlier = parser.add_mutually_exclusive_group()
    for name, summary in (
        ("resume", "go on although the run in DIR has finished, or had other settings"),
        ("overwrite", "delete the checkpoints and the model in DIR, and start anew"),
    ):
        earlier.add_argument(f"--{name}", dest="permission", action="store_const", const=name, help=summary)
    add_recipe_arguments(parser)


def run(args: argparse.Namespace) -> int:
    recipe = recipe_from(args.recipe, args)
    from sp_train.finetune.run import finetune  # slow to import, so a misspelt key is reported first

    # DeepSpeed and Accelerate call collectives by their older names, which is nothing that a user can mend.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    # The Trainer accumulates by itself, and Accelerate warns of that in every run.
    logging.getLogger("accelerate.accelerator").addFilter(lambda record: "steps mismatch" not in str(record.msg))
    try:
        code = finetune(recipe, args.permission)
    except HangError as error:
        _die(f"sp-train finetune: {error}\n")
    except SequenceParallelError:
        raise  # every rank has it, and all leave together
    except Exception:
        _die(f"Rank {os.environ.get('RANK', 0)} failed. {traceback.format_exc()}")
    dist.barrier()  # launchers kill the rest when one rank exits with a code, and rank 0 has the last word
    dist.destroy_process_group()
    return code


def _die(message: str) -> NoReturn:
    """The other ranks may be inside a collective, where an orderly shutdown would wait for them. A death wakes them."""
    sys.stdout.flush()
    sys.stderr.write(message)  # in one piece
    sys.stderr.flush()
    os._exit(1)
