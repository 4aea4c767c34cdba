"""`sp-train finetune`: trains by a recipe, on every rank of a job."""

import argparse

from sp_train.cli.launch import run_job
from sp_train.cli.recipe import add_recipe_arguments, recipe_from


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

    return run_job("finetune", lambda: finetune(recipe, args.permission))
