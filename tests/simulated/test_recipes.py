"""The shipped video recipes on the simulated device, in bf16, with tiny models and real H.264 files."""

import json
import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from transformers.video_utils import load_video

from sp_train.finetune.engine import engine_config, zero_stage
from sp_train.finetune.recipe import read_recipe
from tests.finetune import jobs
from tests.finetune.lesson import batches_of, weights, write_chats
from tests.finetune.test_recipes import FAMILIES
from tests.simulated.build import environment
from tests.support.processors import save_tiny_model
from tests.support.ranks import DEADLINE, free_port
from tests.support.videos import write_video

pytestmark = pytest.mark.simulated
ROOT = Path(__file__).parents[2]
TURNS = [{"type": "text", "text": "What happens?"}], [{"type": "text", "text": "The numbers rise."}]


def write_job(folder, recipe, model, video, rows=4, **overrides):
    """A recipe that extends a shipped one with what a test must change. Returns its path, and a row's messages."""
    user = [{"type": "video", "path": str(video)}, *TURNS[0]]
    messages = [{"role": "user", "content": user}, {"role": "assistant", "content": TURNS[1]}]
    (folder / "data.jsonl").write_text((json.dumps({"messages": messages}) + "\n") * rows)
    # The first step of a warm-up has a learning rate of zero.
    training = {"max_steps": 2, "warmup_steps": 0, "gradient_accumulation_steps": 2, "learning_rate": 3e-3}
    training |= {"logging_steps": 1, "dataloader_num_workers": 1}
    job = {"extends": str(ROOT / "recipes" / f"{recipe}.yaml"), "model": str(model), "size": 2, **overrides}
    job |= {"data": {"train": str(folder / "data.jsonl"), **job.get("data", {})}}
    job |= {"training": training | job.get("training", {})}
    (folder / "job.yaml").write_text(yaml.safe_dump(job))
    return folder / "job.yaml", messages


def losses(output):
    history = json.loads((output / "trainer_state.json").read_text())["log_history"]
    return [entry["loss"] for entry in history if "loss" in entry]


def watch_tokens(model, device):
    """A dict that gains the ids and the positions of the model's first call on that device."""
    seen, decoder = {}, model.get_decoder()

    def note(key, index, _, args):
        if args[index].device.type == device:
            seen.setdefault(key, args[index].cpu())

    decoder.embed_tokens.register_forward_pre_hook(partial(note, "ids", 0))
    decoder.rotary_emb.register_forward_pre_hook(partial(note, "positions", 1))
    return seen


def tokens_in(seen):
    return torch.cat([seen["ids"], seen["positions"].flatten(0, -2)]).T.tolist()


def report_tokens(folder):
    """Each rank saves the ids and positions of its first call, and what its engine and kernel were."""
    from torch_npu.operators import attention

    watched = []

    def begin(_, objects):
        watched.append(watch_tokens(objects["model"], "npu"))

    def end(_, objects):
        (seen,), zero = watched, objects["optimizer"].optimizer
        seen.update(engine=type(zero).__name__, operators=set(attention.calls), dtype=objects["model"].dtype)
        seen["sums"] = {zero.communication_data_type, zero.gradient_accumulation_dtype}
        torch.save(seen, folder / f"seen-{os.environ['RANK']}.pt")

    jobs._on("on_train_begin", begin)
    jobs._on("on_train_end", end)


def served_tokens(output, model, messages, monkeypatch):
    """Each token's id and position, as stock transformers makes them from the saved folder."""

    def fetch_videos(self, paths, sample_indices_fn):
        loaded = (load_video(path, backend="pyav", sample_indices_fn=sample_indices_fn) for path in paths)
        return zip(*loaded, strict=True)

    monkeypatch.setattr(transformers.BaseVideoProcessor, "fetch_videos", fetch_videos)  # its default needs torchcodec
    processor = transformers.AutoProcessor.from_pretrained(output)
    batch = processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt")
    plain = transformers.AutoModelForImageTextToText.from_pretrained(model)
    seen = watch_tokens(plain, "cpu")
    with torch.no_grad():
        plain(**batch)
    return tokens_in(seen)


@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [
        ("ascend-qwen2.5-vl-7b-video-128k", {}),
        ("ascend-qwen2.5-vl-7b-video-1m", {}),
        ("ascend-qwen3-vl-8b-video-128k", {}),
        ("ascend-qwen3-vl-8b-video-1m", {"deepspeed": str(ROOT / "configs/ascend-zero3-offload.json")}),
        ("ascend-qwen3-vl-8b-video-1m-one-node", {}),
        ("ascend-qwen3-vl-8b-lora", {}),
        ("qwen3.5-9b-video-128k", {}),
        ("gemma4-31b-video-128k", {}),
    ],
)
def test_it_trains_on_what_is_served_and_resumes(on_device, tmp_path, monkeypatch, recipe, overrides):
    family, _ = FAMILIES[read_recipe(str(ROOT / "recipes" / f"{recipe}.yaml"), {}).model]
    model = save_tiny_model(family, tmp_path / "model")
    video = write_video(tmp_path / "v.mp4", range(613), rate=7)  # bf16 cannot hold the time between its frames
    job, messages = write_job(tmp_path, recipe, model, video, data={"max_pixels": 16 * 16}, **overrides)
    unbroken, resumed = tmp_path / "unbroken", tmp_path / "resumed"
    jobs.succeed(2, job, "--output", unbroken, hooks=[partial(report_tokens, tmp_path)])

    seen = [torch.load(tmp_path / f"seen-{rank}.pt") for rank in range(2)]
    trained = [row for each in seen for row in tokens_in(each)]
    assert sorted(trained) == sorted(served_tokens(unbroken, model, messages, monkeypatch))
    assert seen[0]["dtype"] == torch.bfloat16 and seen[0]["sums"] == {torch.float32}
    assert "npu_fusion_attention_grad" in seen[0]["operators"]
    assert ("Stage3" in seen[0]["engine"]) == (zero_stage(engine_config(read_recipe(str(job), {}).deepspeed)) == 3)
    assert losses(unbroken)[1] < losses(unbroken)[0]

    if overrides or "lora" in recipe:  # plain ZeRO-2 is resumed under the launcher
        jobs.stop_after(1, 2, job, "--output", resumed)
        jobs.succeed(2, job, "--output", resumed)
        torch.testing.assert_close(weights(resumed), weights(unbroken), rtol=0, atol=0)


def launch(job, output, variables, stop_at=None):
    """The `deepspeed` launcher on two ranks. With `stop_at`, it gets SIGTERM once that text is in the log."""
    command = [Path(sys.executable).with_name("deepspeed"), "--num_gpus", "2", "--master_port", str(free_port())]
    command += ["--module", "sp_train", "finetune", job, "--output", output]
    log = output.with_suffix(".log")
    with log.open("w") as file:
        launcher = subprocess.Popen(
            command, env=os.environ | variables, stdout=file, stderr=file, start_new_session=True
        )
    try:
        if stop_at:
            jobs.wait_until(lambda: stop_at in log.read_text() or launcher.poll() is not None, log.read_text, 0.01)
            launcher.terminate()
        code = launcher.wait(DEADLINE)
        jobs.wait_until(lambda: not jobs.processes_of([launcher.pid]), log.read_text)
    finally:
        for process in jobs.processes_of([launcher.pid]):
            process.send_signal(signal.SIGKILL)
    assert stop_at or code == 0, log.read_text()
    return log.read_text()


def test_the_128k_recipe_under_the_launcher_stops_resumes_and_tracks_compiled_cpu_ranks(tmp_path, monkeypatch):
    """The video is short, since the emulator attends densely, in fp64."""
    monkeypatch.syspath_prepend(ROOT / "scripts")
    from bench import footage

    footage.save_model(model := tmp_path / "model")
    footage.write_video(video := tmp_path / "v.mp4", 48, size=(448, 448), bit_rate="300k")
    training = {"max_steps": 3, "gradient_accumulation_steps": 1, "bf16": True}
    job, _ = write_job(tmp_path, "ascend-qwen3-vl-8b-video-128k", model, video, training=training)
    assert "Stopped by SIGTERM" in launch(job, tmp_path / "device", environment(), stop_at="step 1/")
    log = launch(job, tmp_path / "device", environment())
    assert "step 1/" not in log and "runs on the ascend kernel" in log, log

    fused = {"compile": True, "deterministic": True}
    job, _ = write_job(tmp_path, "qwen3-vl-8b-video-128k", model, video, training=training, sp_train=fused)
    log = launch(job, tmp_path / "cpu", {})
    assert "runs compiled" in log and "runs as eager" not in log, log

    assert losses(tmp_path / "device") == pytest.approx(losses(tmp_path / "cpu"), rel=5e-3)
    start, on_device, on_cpu = (weights(tmp_path / name) for name in ("model", "device", "cpu"))

    def distance(other):
        return torch.stack([(other[name].float() - on_cpu[name].float()).norm() for name in on_cpu]).norm()

    assert distance(on_device) < distance(start) / 5


def test_lora_on_divided_experts(on_device, tmp_path):
    model, data = save_tiny_model("qwen3_moe", tmp_path / "model"), write_chats(tmp_path / "chats.jsonl", rows=1)
    words = ["--model", model, "--data", data, "--ep-size", 2, "--lora", "--max-steps", 2, "--learning-rate", 3e-3]
    jobs.succeed(2, *words, "--output", tmp_path / "out")
    plain = transformers.AutoModelForCausalLM.from_pretrained(model)
    first, second = losses(tmp_path / "out")
    assert second < first == pytest.approx(plain(**batches_of(data, model, 1)[0]).loss.item(), rel=5e-3)
    assert all(tensor.any() for tensor in weights(tmp_path / "out").values())
