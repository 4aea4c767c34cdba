#!/usr/bin/env bash
# Fine-tunes SmolVLM-256M on two ranks that share each sequence, and prints held-out loss before and after.
# It sets up .venv by itself. Each run gets a new folder under outputs/. Arguments go to `sp-train finetune`.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/environment.sh all,quickstart

mkdir -p outputs
run=$(mktemp -d outputs/quickstart-XXXX)
python scripts/quickstart_data.py "$run/data"

read -r gpus port threads < <(python -c '
import os, socket, torch
with socket.socket() as probe:
    probe.bind(("127.0.0.1", 0))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    print(torch.cuda.device_count(), probe.getsockname()[1], max(cores // 2, 1))')
if ((gpus < 2)); then  # two ranks cannot share one GPU
    export DS_ACCELERATOR=cpu CUDA_VISIBLE_DEVICES=
fi
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$threads}

deepspeed --num_gpus 2 --master_port "$port" --module sp_train finetune recipes/quickstart.yaml \
    --data "$run/data/train.jsonl" --eval-data "$run/data/held_out.jsonl" --output "$run/model" "$@"

python - "$run/model" <<'PYTHON'
import json, pathlib, sys

history = json.loads(pathlib.Path(sys.argv[1], "trainer_state.json").read_text())["log_history"]
before, *_, after = (entry["eval_loss"] for entry in history if "eval_loss" in entry)
print(f"\nHeld-out loss before: {before:.4f}\nHeld-out loss after:  {after:.4f}\nThe model is in {sys.argv[1]}")
sys.exit(0 if after < before else "The loss did not fall.")
PYTHON
