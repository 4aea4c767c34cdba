import json
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import torch

import sp_train
from scripts.bench.meters import Traffic
from sp_train.cli import main
from sp_train.layout.placement import Layout
from sp_train.models.context import active_context
from sp_train.planning.job import Job, LayerMemoryPolicy, ZeroOptions
from sp_train.planning.memory import memory
from sp_train.planning.shape import read_model_config, shape_of
from sp_train.settings import Settings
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
    [
        ("llama-3.1-8b", 8.03, None),
        ("qwen3-8b", 8.19, None),
        ("qwen3-vl-8b", 8.77, 4),
        ("qwen2.5-vl-7b", 8.29, 4),
        ("gemma-3-12b", 12.19, 16),
        ("gemma-4-31b", 31.27, 9),
        ("qwen3-30b-a3b", 30.53, None),
        ("glm-4.5-air", 106.85, None),
    ],
)
def test_the_shipped_dimensions_give_the_published_sizes(name, billions, patches):
    shape = shape_of(read_model_config(str(MODELS / f"{name}.json")))
    assert round(shape.parameters / 1e9, 2) == billions
    assert (shape.tower and shape.tower.patches) == patches


@pytest.mark.slow
def test_a_million_tokens_on_four_nodes(capsys):
    assert main(["plan", str(QWEN), "--tokens", "1M", "--devices", "32", "--memory", "80GB", "--size", "32"]) == 0
    printed = capsys.readouterr().out
    assert "Predictions, not measurements, for 1,048,576 tokens" in printed
    assert "Recommended: groups of 32, as ulysses 8 x" in printed
    assert "of free memory for media" in printed and "inside a node" in printed and "262,144 positions" in printed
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
    """With mixed precision and Adam, a parameter takes 2 + 2 + 12 bytes, and each stage divides one more of those.

    From stage 2 on, our configurations sum the gradients in fp32.
    """
    parameters, embedding = 8_030_261_248, 128256 * 4096
    for stage, (weights, gradients, optimizer) in enumerate([(2, 2, 12), (2, 2, 1.5), (2, 0.5, 1.5), (0.25, 0.5, 1.5)]):
        needed = plan(LLAMA, f"--tokens 8K --devices 8 --memory 1TB --size 2 --zero {stage}")["options"][0]["memory"]
        assert needed["optimizer"] == optimizer * parameters
        assert 0 <= needed["gradients"] - gradients * parameters <= 6 * embedding
        assert 0 <= needed["weights"] - weights * parameters <= 3 * embedding


def test_lora_a_frozen_tower_and_offload_each_save_what_they_should():
    def needed(engine=None, **options):
        engine = engine or ZeroOptions()
        job = Job(shape, 8, **options)
        policy = LayerMemoryPolicy(False, keep_attention=36, offload_activations=36 * engine.offload_activations)
        return memory(job, Layout(8, 1), engine, policy, 2**18)

    shape = shape_of(read_model_config(str(QWEN)))

    full, frozen, lora = needed(), needed(freeze_vision=True), needed(lora_rank=16)
    assert round((full.optimizer - frozen.optimizer) * 8 / 12e6) == 576  # million, in the tower
    assert lora.optimizer * 8 / 12 == 43_646_976  # as peft counts them
    offloaded = needed(ZeroOptions(offload_activations=True))
    assert offloaded.saved + offloaded.host == full.saved + full.media and offloaded.host > 16 * GIB
    assert needed(ZeroOptions(offload_states=True)).optimizer == 0
    # Two micro-batches of a rank's pixels: four patches a token, each of two frames of 16 x 16, in fp32.
    assert 0 < full.media - 2 * 2**15 * 4 * (2 * 3 * 16 * 16) * 4 < GIB and needed(media_share=0).host == 0
    assert needed(tile_tokens=2**15).activations > full.activations + 10 * GIB  # of logits
    assert needed(reference=True).weights == 2 * full.weights
    assert needed(reference=True, lora_rank=16).weights == lora.weights
    shape = replace(shape, adapter=replace(shape.adapter, media=None))  # every rank then runs the whole tower
    assert needed().media == pytest.approx(8 * full.media, rel=0.25) and needed().activations > 2 * full.activations


def test_the_flags_reach_the_plan(plan):
    flags = "--tokens 256K --devices 2 --size 2 --memory 1TB --zero 2 --offload activations"
    usual = plan(QWEN, flags)
    other = plan(QWEN, f"{flags} --deterministic --reference --freeze-vision --media-share 0.5")
    assert (
        usual["deepspeed"]["sp_train"]["offload_activations"] is other["deepspeed"]["sp_train"]["deterministic"] is True
    )
    before, after = (found["options"][0]["memory"] for found in (usual, other))
    assert after["weights"] == 2 * before["weights"] and after["optimizer"] < before["optimizer"]
    assert after["media"] == pytest.approx(before["media"] / 2, rel=0.1)


def test_spare_memory_is_spent_and_scarce_memory_is_saved(plan):
    """From short to long: layers that keep everything, then offload, and last of all attention that runs twice."""
    flags = "--devices 8 --size 8 --memory 80GB --host-memory 1TB --zero 3"
    short, long, longest = (plan(LLAMA, f"{flags} --tokens {tokens}") for tokens in ("128K", "1M", "3M"))
    spending, offloading, repeating = (found["deepspeed"]["sp_train"] for found in (short, long, longest))
    assert 0 < spending["keep_activations"] < 32 and "offload_activations" not in spending
    assert 1 < offloading["offload_activations"] < 32 and "keep_attention" not in offloading
    assert 0 < repeating["keep_attention"] < 32
    assert longest["options"][0]["memory"]["host"] * 8 <= 1024 * GIB
    for found in (short, long, longest):
        assert 64 * GIB < found["options"][0]["total"] <= 72 * GIB
        Settings(**found["deepspeed"]["sp_train"])


def test_divided_experts_are_held_by_shares(plan, capsys):
    model, flags = MODELS / "qwen3-30b-a3b.json", "--tokens 32K --devices 16 --size 2 --memory 80GB"
    by_two, by_eight = (plan(model, f"{flags} --ep-size {size}")["options"][0]["memory"] for size in (2, 8))
    experts = 128 * 3 * 2048 * 768  # of a layer, of which three are gathered at a time, in bf16
    assert by_two["weights"] - by_eight["weights"] == 3 * 2 * experts * (1 / 2 - 1 / 8)
    assert by_eight["optimizer"] == pytest.approx(8 * 30.53e9 / 16, rel=1e-3)
    for wrong, message in (("--ep-size 3", "one of 2, 4, 8, 16"), ("--ep-size 8 --zero 3", "Leave out --zero")):
        assert main(["plan", str(model), *flags.split(), *wrong.split()]) == 1
        assert message in capsys.readouterr().err


def test_the_micro_batch_is_as_long_as_fits(plan):
    flags = "--devices 8 --size 2 --memory 80GB"
    found = plan(LLAMA, f"{flags} --tokens 4K")
    option, most = found["options"][0], found["micro_batch_tokens"]
    job = Job(shape_of(read_model_config(str(LLAMA))), 8, compiles=True)
    chosen = Layout(**option["layout"]), ZeroOptions(**option["savings"]), LayerMemoryPolicy(**option["mix"])
    assert most > 4096 and memory(job, *chosen, most).total <= 72 * GIB < memory(job, *chosen, most + 1024).total


@pytest.mark.slow
def test_without_tokens_it_gives_the_longest_that_fits(plan, capsys):
    flags = "--devices 8 --size 8 --memory 80GB"
    found = plan(LLAMA, flags)
    assert f"{found['tokens']:,}" in found["notes"][0] and "--offload activations" in found["notes"][1]
    assert 71 * GIB < found["options"][0]["total"] <= 72 * GIB
    assert main(["plan", str(LLAMA), *flags.split(), "--offload", "none", "--tokens", str(found["tokens"] + 1024)]) == 1
    assert f"--tokens {found['tokens']}, the most that fit" in capsys.readouterr().err
    assert main(["plan", str(LLAMA), *flags.split(), "--tokens", "3M", "--host-memory", "64GB"]) == 1
    assert "more --host-memory" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model_type", "message"),
    [("recurrent_gemma", "verify` would refuse this model"), ("mamba", "has no attention heads")],
)
def test_nothing_is_recommended_for_a_model_that_would_be_refused(capsys, model_type, message):
    Path("model.json").write_text(json.dumps({"model_type": model_type}))
    assert main(["plan", "model.json", "--tokens", "8K", "--devices", "8", "--memory", "80GB"]) == 1
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out and not Path("deepspeed-plan.json").exists()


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
        ("llama.json", "--memory 1GB --size 2", "No layout is predicted to fit"),
        ("llama.json", "--output llama.json/ds.json --size 2", "Cannot write"),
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
