import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import torch

import sp_train
from scripts.bench.meters import Traffic
from sp_train.cli import main
from sp_train.models.context import active_context
from sp_train.planning.shape import read_model_config, shape_of
from tests.support.parity import build, text_config

ROOT = Path(__file__).parents[2]
MODELS = ROOT / "recipes/models"
LLAMA, QWEN = MODELS / "llama-3.1-8b.json", MODELS / "qwen3-vl-8b.json"
GIB = 2**30


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def plan(capsys):
    def run(model, flags):
        assert main(["plan", str(model), *flags.split(), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize(
    ("name", "billions", "patches"),
    [("llama-3.1-8b", 8.03, None), ("qwen3-vl-8b", 8.77, 4), ("qwen2.5-vl-7b", 8.29, 4), ("gemma-3-12b", 12.19, 16)],
)
def test_the_shipped_dimensions_give_the_published_sizes(name, billions, patches):
    shape = shape_of(read_model_config(str(MODELS / f"{name}.json")))
    assert round(shape.parameters / 1e9, 2) == billions
    assert (shape.tower and shape.tower.patches) == patches


def test_a_million_tokens_on_four_nodes(capsys):
    assert main(["plan", str(QWEN), "--tokens", "1M", "--devices", "32", "--memory", "80GB", "--per-node", "8"]) == 0
    printed = capsys.readouterr().out
    assert "Predictions, not measurements, for 1,048,576 tokens" in printed
    assert "Recommended: groups of 32, as ulysses 8 x" in printed
    assert "A smaller group would need" in printed and "inside a node" in printed and "262,144 positions" in printed
    section = json.loads(Path("deepspeed-plan.json").read_text())["sp_train"]
    assert (section["size"], section["head_degree"]) == (32, 8)


@pytest.mark.parametrize(
    ("name", "flags"), [("zero2", "--zero 2"), ("zero3", "--zero 3"), ("zero3-offload", "--zero 3 --offload states")]
)
def test_the_written_json_is_the_shipped_one_with_a_layout(plan, name, flags):
    plan(LLAMA, f"--tokens 8K --devices 8 --memory 80GB --size 2 --output new/ds.json {flags}")
    written = json.loads(Path("new/ds.json").read_text())
    assert written | {"sp_train": {"size": written["sp_train"]["size"]}} == json.loads(
        (ROOT / f"configs/{name}.json").read_text()
    )


def test_states_follow_the_zero_paper(plan):
    """With mixed precision and Adam, a parameter takes 2 + 2 + 12 bytes, and each stage divides one more of those."""
    parameters, embedding = 8_030_261_248, 128256 * 4096
    for stage, (weights, gradients, optimizer) in enumerate(
        [(2, 2, 12), (2, 2, 1.5), (2, 0.25, 1.5), (0.25, 0.25, 1.5)]
    ):
        needed = plan(LLAMA, f"--tokens 8K --devices 8 --memory 1TB --size 8 --zero {stage}")["options"][0]["memory"]
        assert needed["optimizer"] == optimizer * parameters
        assert 0 <= needed["gradients"] - gradients * parameters <= 2 * embedding
        assert 0 <= needed["weights"] - weights * parameters <= 3 * embedding


def test_lora_a_frozen_tower_and_offload_each_save_what_they_should(plan):
    def needed(flags=""):
        return plan(QWEN, f"--tokens 256K --devices 8 --memory 1TB --size 8 --zero 2 {flags}")["options"][0]["memory"]

    full, frozen, lora = needed(), needed("--freeze-vision"), needed("--lora-rank 16")
    assert round((full["optimizer"] - frozen["optimizer"]) * 8 / 12e6) == 576  # million, in the tower
    assert lora["optimizer"] * 8 / 12 == 43_646_976  # as peft counts them
    assert needed("--media-share 0")["saved"] == lora["saved"] == frozen["saved"] < full["saved"]
    offloaded = needed("--offload activations")
    assert offloaded["saved"] + offloaded["host"] == full["saved"] + full["media"] and offloaded["host"] > 16 * GIB
    assert needed("--offload states")["optimizer"] == 0


def test_without_tokens_it_gives_the_longest_that_fits(plan, capsys):
    flags = "--devices 8 --memory 80GB"
    found = plan(LLAMA, flags)
    assert f"{found['tokens']:,}" in found["notes"][0] and "--offload activations" in found["notes"][1]
    assert 71 * GIB < found["options"][0]["total"] <= 72 * GIB
    assert main(["plan", str(LLAMA), *flags.split(), "--offload", "none", "--tokens", str(found["tokens"] + 1024)]) == 1
    assert f"--tokens {found['tokens']}, the most that fit" in capsys.readouterr().err
    longer = plan(LLAMA, f"{flags} --tokens 1M")
    assert longer["deepspeed"]["sp_train"]["offload_activations"]
    assert main(["plan", str(LLAMA), *flags.split(), "--tokens", "1M", "--host-memory", "64GB"]) == 1
    assert "more --host-memory" in capsys.readouterr().err


def _step(config, section, attention):
    sp_train.enable({"sp_train": section})
    model = sp_train.parallelize(build(config, attention))
    model.activation_checkpointing_enable()
    layouts = []
    model.model.norm.register_forward_hook(lambda *_: layouts.append(asdict(active_context().partition.layout)))
    ids = torch.randint(3, 90, (1, 512))
    with Traffic(model.model) as traffic:
        model(input_ids=ids, labels=ids).loss.backward()
    return layouts[0], traffic.received


def test_ranks_follow_the_plan_and_receive_the_predicted_bytes(plan, ranks):
    config = text_config(num_attention_heads=8, num_key_value_heads=2)
    config.save_pretrained("tiny")
    found = plan("tiny", "--tokens 512 --devices 2 --memory 1GB --size 2 --cpu")
    gather, ulysses = found["options"]
    layouts, received = zip(*ranks(2, _step, config, found["deepspeed"]["sp_train"], found["attention"]), strict=True)
    assert layouts[0] == gather["layout"] and gather["layout"]["sequence_degree"] == 2
    assert 0.8 * gather["attention_bytes"] < max(received) <= gather["attention_bytes"]  # it counts the longest fetch
    assert ranks(2, _step, config, {}, "sp_ulysses")[0] == (ulysses["layout"], ulysses["attention_bytes"])


@pytest.mark.parametrize(
    ("model", "flags", "message"),
    [
        ("./missing", "", "There is no ./missing"),
        ("broken.json", "", "Cannot read a model's config"),
        ("vit.json", "", "Cannot build a language model"),
        ("llama.json", "--size 3", "Set size with --size to 1, 2, 4 or 8"),
        ("llama.json", "--freeze-vision", "no vision tower"),
        ("llama.json", "--zero 0 --offload states", "from ZeRO-1 on"),
        ("llama.json", "--memory 1GB", "No layout is predicted to fit"),
        ("llama.json", "--output llama.json/ds.json", "Cannot write"),
        ("llama.json", "--output llama.json", "would overwrite"),
    ],
)
def test_bad_input_is_explained(capsys, model, flags, message):
    shutil.copy(LLAMA, "llama.json")
    Path("broken.json").write_text("{")
    Path("vit.json").write_text('{"model_type": "vit"}')
    assert main(["plan", model, "--devices", "8", "--memory", "80GB", *flags.split()]) == 1
    assert message in capsys.readouterr().err
    assert not Path("deepspeed-plan.json").exists()


@pytest.mark.parametrize("flags", ["--memory 80", "--tokens 0", "--tokens 1,5M", "--devices -1", "--media-share 2"])
def test_bad_numbers_are_refused(capsys, flags):
    with pytest.raises(SystemExit):
        main(["plan", str(LLAMA), "--devices", "8", "--memory", "80GB", *flags.split()])
    assert f"{flags.split()[1]!r} is not" in capsys.readouterr().err
