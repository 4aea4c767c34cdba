"""`sp-train finetune` from its flags to the saved model."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from sp_train.finetune.progress import ProgressBar
from tests.finetune.jobs import processes_of, report_engine, succeed, wait_until
from tests.finetune.lesson import SGD, STEPS, assert_same, batches_of, checkpoints, logged, weights, write_chats
from tests.support.processors import save_tiny_model
from tests.support.ranks import free_port

ROOT = Path(__file__).parents[2]
ONE_ROW = ["--per-device-train-batch-size", 1]


@pytest.mark.parametrize(
    ("world", "words", "engine"),
    [
        (2, [], "DeepSpeedZeroOptimizer"),
        pytest.param(4, ["--deepspeed", ROOT / "configs/zero3.json", *ONE_ROW], "_Stage3", marks=pytest.mark.slow),
        pytest.param(2, ["--deepspeed", "zero3-offload", "--attention", "sp_ring"], "_Stage3", marks=pytest.mark.slow),
    ],
    ids=["default", "zero3, two groups", "offload"],
)
def test_it_trains_as_a_plain_loop_does(lesson, output, tmp_path, world, words, engine):
    report = tmp_path / "report"
    log = succeed(
        world, lesson.recipe, "--output", output, "--timeout", 555, *words, hooks=[partial(report_engine, report)]
    )
    lesson.check(output, report)
    found = torch.load(report)
    assert found["engine"].endswith(engine) and found["timeout"] == 555
    figures = r"loss \d\.\d+, [\d,]+ tokens/s, peak memory \d+\.\d GiB, \S+ TFLOP/s a rank, \d+% waiting for data"
    assert len(re.findall(rf"step \d/6: {figures}", log)) == STEPS
    assert checkpoints(output) == [4, 6]


@pytest.mark.slow
def test_lora_trains_the_language_model_alone_and_reports_held_out_loss(lesson, output, tmp_path):
    base = save_tiny_model("qwen3_vl", tmp_path / "model")
    chats = write_chats(tmp_path / "chats.jsonl", rows=3, media="image")
    words = ["--model", base, "--data", chats, "--eval-data", chats, "--output", output, "--learning-rate", "1e-2"]
    log = succeed(2, *words, "--lora-rank", 4, "--deepspeed", "zero3")

    assert all(".language_model.layers." in name for name in weights(output)) and len(weights(output)) == 2 * 7 * 2
    (batch,) = batches_of(chats, output, rows=3)
    model = peft.PeftModel.from_pretrained(transformers.AutoModelForImageTextToText.from_pretrained(base), output)
    with model.disable_adapter():
        before = model(**batch).loss.item()
    reported = [float(number) for number in re.findall(r"held-out loss ([\d.]+)", log)]
    assert reported == pytest.approx([before, model(**batch).loss.item()], abs=1e-4) and reported[1] < reported[0]


@pytest.mark.slow
def test_a_frozen_tower_stays_and_the_best_checkpoint_is_the_final_model(lesson, output, tmp_path):
    base = Path(save_tiny_model("smolvlm", tmp_path / "model"))
    chats = write_chats(tmp_path / "chats.jsonl", rows=3, media="image")
    words = ["--model", base, "--data", chats, "--eval-data", chats, "--output", output, "--learning-rate", "1e-2"]
    # The highest loss counts as the best, so that the best is not simply the last.
    best = ["--load-best-model-at-end", "--greater_is_better", "--save-steps", 1]
    succeed(2, *words, *best, "--freeze-vision")
    assert checkpoints(output) == [1, 3]
    assert_same(weights(output), weights(output / "checkpoint-1"), tolerance=0)
    changed = {name for name, tensor in weights(base).items() if not torch.equal(tensor, weights(output)[name])}
    assert changed == {name for name in weights(base) if "vision_model" not in name}


@pytest.mark.slow
@pytest.mark.parametrize("stage", [0, 3])  # test_release.py has stage 2
def test_a_tied_output_layer_is_saved_once(output, tmp_path, stage):
    base = ROOT / "tests/finetune/released"
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": stage}}))
    words = ["--model", base / "model", "--data", base / "chats.jsonl", "--deepspeed", tmp_path / "ds.json"]
    succeed(1, *words, "--output", output, "--max-steps", 1)
    assert weights(output).keys() == weights(output / "checkpoint-1").keys() == weights(base / "model").keys()


def slow_down_loading(seconds):
    from sp_train.data.dataset import IndexedRows

    real = IndexedRows.__getitem__
    IndexedRows.__getitem__ = lambda self, index: time.sleep(seconds) or real(self, index)


@pytest.mark.slow
def test_the_log_has_the_flops_and_the_wait_for_data(lesson, output):
    words = ["--model", lesson.model, "--data", lesson.data, "--output", output, "--max-steps", 2, *SGD]
    succeed(1, *words, "--dataloader-num-workers", 0, hooks=[partial(slow_down_loading, 1.0)])

    model = transformers.AutoModelForCausalLM.from_pretrained(lesson.model, attn_implementation="eager")
    expected = []
    for batch in batches_of(lesson.data, lesson.model, rows=1)[:2]:
        with FlopCounterMode(display=False) as counter:
            model(**batch).loss.backward()
        tokens = batch["input_ids"].numel()
        masked = 2 * 3 * 4 * model.config.hidden_size * tokens * (tokens - 1) // 2  # two layers' scores of later keys
        expected.append(counter.get_total_flops() - masked)
    assert logged(output, "total_flos") == pytest.approx([sum(expected)], rel=0.01)  # the norms' weights count too
    # A step's seconds follow from its FLOPs, and the loader's sleep is among the waiting.
    speeds, shares = logged(output, "model_tflops_per_rank"), logged(output, "data_wait_share")
    for flops, speed, share in zip(expected, speeds, shares, strict=True):
        assert share <= 1 and share * flops / (speed * 1e12) >= 0.99


@pytest.mark.slow
def test_a_wheel_runs_under_the_deepspeed_launcher_and_saves_when_that_is_ended(lesson, output, tmp_path):
    source, installed = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(ROOT / "sp_train", source / "sp_train", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--target", installed, source], check=True)
    env = os.environ | {"PYTHONPATH": str(installed), "DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    where = [sys.executable, "-c", "import importlib.util as u; print(u.find_spec('sp_train').origin)"]
    assert str(installed) in subprocess.check_output(where, env=env, cwd=tmp_path, text=True)

    log = tmp_path / "log"
    launch = [Path(sys.executable).with_name("deepspeed"), "--num_gpus", "2", "--master_port", str(free_port())]
    words = ["--model", lesson.model, "--data", lesson.data, "--output", output, "--size", "2", "--max-steps", "99999"]
    with log.open("w") as file:
        command = [*launch, "--module", "sp_train", "finetune", *words, "--save-strategy", "no"]
        launcher = subprocess.Popen(command, env=env, cwd=tmp_path, stdout=file, stderr=file, start_new_session=True)
    try:
        wait_until(lambda: "step 1/" in log.read_text() or launcher.poll() is not None, log.read_text)
        launcher.terminate()
        launcher.wait()
        wait_until(lambda: not processes_of([launcher.pid]), log.read_text)
    finally:
        for process in processes_of([launcher.pid]):
            process.send_signal(signal.SIGKILL)
    assert "Stopped by SIGTERM" in log.read_text(), log.read_text()
    (step,) = checkpoints(output)
    assert json.loads((output / f"checkpoint-{step}" / "progress.json").read_text())["ranks"] == 2


def test_a_terminal_gets_one_bar_with_the_figures(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    args, state = SimpleNamespace(disable_tqdm=False), transformers.TrainerState(global_step=3, max_steps=8)
    logs = {"loss": 1.5, "train_tokens_per_second": 12345.0, "peak_memory_gib": 4.0}
    logs |= {"model_tflops_per_rank": 412.3, "data_wait_share": 0.25, "skipped_steps": 0}
    bar = ProgressBar()
    bar.on_train_begin(args, state, None)
    bar.on_step_end(args, state, None)
    bar.on_log(args, state, None, logs=logs)
    bar.on_train_end(args, state, None)
    printed = capsys.readouterr()
    figures = "loss 1.5000, 12,345 tokens/s, peak memory 4.0 GiB, 412 TFLOP/s a rank, 25% waiting for data"
    assert printed.out == "" and re.search(f"4/8 .*{figures}", printed.err)
