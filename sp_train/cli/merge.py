"""`sp-train merge`: folds an adapter into its base model."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("adapter", metavar="ADAPTER", help="the adapter's folder, or its name on the Hub")
    parser.add_argument("--output", metavar="DIR", type=Path, required=True, help="a new folder for the merged model")
    parser.add_argument("--base", metavar="M", help="the base model, if it is no longer where the adapter says")
    parser.add_argument("--trust-remote-code", action="store_true", help="run code that comes with the model")


def run(args: argparse.Namespace) -> int:
    from sp_train.finetune.merge import merge  # slow to import

    merge(args.adapter, args.output.expanduser().absolute(), args.base, args.trust_remote_code)
    print(f"The merged model is saved in {args.output}.")
    return 0
