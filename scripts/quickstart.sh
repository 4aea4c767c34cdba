#!/usr/bin/env bash
# Fine-tunes SmolVLM2-256M on questions about videos, on two ranks that share each video. It prints the answers to
# held-out questions before and after. It sets up .venv by itself, and each run gets a new folder under outputs/.
# Its arguments override the recipe's keys, as in `scripts/quickstart.sh --max-frames 4`.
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

sp_train() {
    torchrun --nproc-per-node 2 --master-port "$port" -m sp_train "$1" recipes/quickstart.yaml "${@:2}"
}
base=$(sed -n 's/^model: //p' recipes/quickstart.yaml)
sp_train evaluate --model "$base" --data "$run/data/held_out.jsonl" --output "$run/before" "$@"
sp_train finetune --data "$run/data/train.jsonl" --output "$run/model" "$@"
sp_train evaluate "$@" --model "$run/model" --data "$run/data/held_out.jsonl" --output "$run/after"

python - "$run" <<'PYTHON'
import json, pathlib, sys

run = pathlib.Path(sys.argv[1])
files = "data/held_out.jsonl", "before/predictions.jsonl", "after/predictions.jsonl"
for row, before, after in zip(*(map(json.loads, (run / file).read_text().splitlines()) for file in files)):
    print("\n" + row["question"], *(f"({letter}) {text}" for letter, text in zip("ABC", row.get("options", ()))))
    for name, text in (("wanted", row["answer"]), ("before", before["prediction"]), ("after", after["prediction"])):
        print(f"  {name + ':':8}{' '.join(text.split())}")
before, after = (json.loads((run / name / "metrics.json").read_text())["metrics"]["loss"] for name in ("before", "after"))
print(f"\nHeld-out loss before: {before:.4f}\nHeld-out loss after:  {after:.4f}\nThe model is in {run / 'model'}")
sys.exit(0 if after < before else "The loss did not fall.")
PYTHON
