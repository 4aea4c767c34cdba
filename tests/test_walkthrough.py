"""The commands of docs/walkthrough.md, in order, on two CPU ranks with a tiny model."""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import transformers

from tests.finetune import jobs
from tests.support.processors import save_tiny_model
from tests.support.videos import write_video

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/walkthrough.md").read_text(encoding="utf-8")
MODEL = "Qwen/Qwen3-VL-8B-Instruct"
LAUNCHERS = {  # each one's words, the ranks that it starts, and the command that it implies
    "sp-train ": (1, ""),
    "deepspeed --num_gpus 2 --module sp_train ": (2, ""),
    "sbatch --gres gpu:2 --ntasks-per-node 2 scripts/slurm/gpu.sbatch ": (2, "finetune --overwrite "),
}


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def run(line, folder):
    """tests/simulated and tests/slurm run the launchers themselves."""
    if line.startswith("sh "):
        (folder / "vllm").write_text('#!/bin/sh\necho vllm "$@"\n')
        (folder / "vllm").chmod(0o755)
        return subprocess.check_output(line, shell=True, text=True, env={"PATH": f"{folder}:{os.environ['PATH']}"})
    (launcher,) = filter(line.startswith, LAUNCHERS)
    world, implied = LAUNCHERS[launcher]
    command, *words = shlex.split(implied + line.removeprefix(launcher))
    ended = jobs.finetune(world, *words, command=command)
    assert ended.codes == [0] * world, ended.log
    return ended.log


@pytest.mark.slow
def test_the_walkthrough_leads_to_a_served_model(ranks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tiny_model("qwen3_vl", tmp_path / "tiny")
    Path("videos").mkdir()
    write_video("videos/harbour.mp4", range(80))
    Path("train.jsonl").write_text(blocks("json")[0] * 4)
    Path("held-out.jsonl").write_text(blocks("json")[0])
    Path("job.yaml").write_text(blocks("yaml")[0].replace(MODEL, "tiny").replace("200704", "1024"))

    for line in "".join(blocks("bash")).replace(MODEL, "tiny").splitlines():
        print(f"$ {line}\n{(printed := run(line, tmp_path))}")

    before, after = (json.loads(Path(name, "metrics.json").read_text())["metrics"] for name in ("before", "after"))
    assert after["loss"] < before["loss"]
    assert printed.startswith("vllm serve") and "--port 8000" in printed
    transformers.AutoModelForImageTextToText.from_pretrained("merged")
    assert transformers.AutoProcessor.from_pretrained("merged").video_processor.fps == 1
