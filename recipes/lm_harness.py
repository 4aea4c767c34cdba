"""Runs tasks of EleutherAI's lm-evaluation-harness on a sharded model. It needs `pip install lm_eval`.

    torchrun --nproc-per-node 8 recipes/lm_harness.py --model outputs/run --tasks niah_single_1 ruler_vt \\
        --metadata '{"max_seq_lengths": [131072]}' --output outputs/ruler.json
"""

import argparse
import json
from pathlib import Path
from typing import Any

import lm_eval
import torch.distributed as dist
from lm_eval.tasks import TaskManager
from lm_eval.utils import make_table
from transformers import AutoModelForCausalLM

import sp_train
from sp_train.comm.device import current_device
from sp_train.evaluation.harness import ShardedLM


def main(argv: list[str] | None = None) -> dict[str, Any] | None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--tasks", nargs="+", required=True)
    parser.add_argument("--include-path", help="a folder of your own tasks, to use in place of the harness's")
    parser.add_argument("--metadata", type=json.loads, default={}, help="settings that some tasks read, as JSON")
    parser.add_argument("--size", type=int, help="ranks that share one sequence (default: all)")
    parser.add_argument("--batch-size", type=int, default=1, help="options in one batch share their context")
    parser.add_argument("--max-length", type=int, help="longer contexts lose their start (default: the model's limit)")
    parser.add_argument("--apply-chat-template", action="store_true")
    parser.add_argument("--limit", type=int, help="the most documents of each task")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--output", type=Path, help="a JSON file for the results")
    args = parser.parse_args(argv)

    sp_train.enable(size=args.size)
    model = AutoModelForCausalLM.from_pretrained(args.model, attn_implementation="sp_auto", dtype=args.dtype)
    model = sp_train.parallelize(model.to(current_device()))
    metadata = {"pretrained": args.model} | args.metadata
    results = lm_eval.simple_evaluate(
        ShardedLM(model, tokenizer=args.model, batch_size=args.batch_size, max_length=args.max_length),
        tasks=args.tasks,
        task_manager=TaskManager(
            include_path=args.include_path, include_defaults=not args.include_path, metadata=metadata
        ),
        apply_chat_template=args.apply_chat_template,
        limit=args.limit,
    )
    if dist.get_rank() == 0:
        print(make_table(results))
        if args.output:
            args.output.parent.mkdir(parents=True, exist_ok=True)
            args.output.write_text(json.dumps(results, indent=2, default=str))
    return results


if __name__ == "__main__":
    main()
