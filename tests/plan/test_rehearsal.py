"""A rehearsal against real ranks, and the planner against rehearsals."""

import json
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from transformers import AutoConfig

import sp_train
from scripts.bench.memory import peak_bytes
from sp_train.cli import main
from sp_train.kernels.torch_cpu import TorchCpu
from sp_train.layout.placement import Layout
from sp_train.planning.attention import busiest_rank
from sp_train.planning.job import Job, LayerMemoryPolicy, ZeroOptions
from sp_train.planning.rehearsal.meter import CallSize
from sp_train.planning.rehearsal.play import count
from sp_train.planning.report import attention_name, settings_section
from sp_train.planning.search import Option
from sp_train.planning.shape import shape_of
from sp_train.planning.sharding import verified
from tests.support.parity import build, text_config
from tests.support.traffic import count_traffic

MODELS = Path(__file__).parents[2] / "recipes/models"
LLAMA = json.loads((MODELS / "llama-3.1-8b.json").read_text()) | {"num_hidden_layers": 4, "vocab_size": 8192}
slow = pytest.mark.slow


def real_step(config, section, attention, tokens):
    sp_train.enable({"sp_train": section}, kernel="torch_cpu")
    model = sp_train.parallelize(build(config, attention))
    model.activation_checkpointing_enable()
    ids, calls, forward = torch.randint(3, 90, (1, tokens)), Counter(), TorchCpu.forward

    def noted(kernel, q, k, v, segments, scores):
        calls[CallSize(False, len(q), len(k), q.shape[1], len(segments.cu_q) - 1)] += 1
        return forward(kernel, q, k, v, segments, scores)

    with (
        patch.object(TorchCpu, "forward", noted),
        count_traffic() as traffic,
        patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchanges,
    ):
        model(input_ids=ids, labels=ids).loss.backward()
    # A rank's rows for itself cross no link.
    stayed = [call.args[0][: call.args[2][dist.get_rank()]].nbytes for call in exchanges.call_args_list]
    peak = peak_bytes(lambda: model(input_ids=ids, labels=ids).loss.backward(), torch.device("cpu"))
    return calls, traffic.received - sum(stayed), peak


@pytest.mark.parametrize(
    "layout", [Layout(2, 1), Layout(1, 2), pytest.param(Layout(1, 4, "ring"), marks=slow)], ids=str
)
def test_it_counts_what_the_real_rank_does(ranks, layout):
    config, tokens = text_config(intermediate_size=1024, hidden_size=48), 128 * layout.size
    job = Job(shape_of(config), layout.size, element_size=4, gpu_kernel="torch_cpu")
    option = Option.of(job, layout, ZeroOptions(), LayerMemoryPolicy(False, keep_attention=1), tokens)
    everyone = ranks(layout.size, real_step, config, settings_section(job, option), attention_name(option), tokens)
    calls, received, peak = everyone[busiest_rank(job.shape.heads, job.shape.kv_heads, layout)]
    counts = count(job, option, tokens)
    assert {size: times for size, times in counts.calls.items() if not size.backward} == calls
    assert counts.inside_node == pytest.approx(received, rel=0.02) and counts.between_nodes == 0
    assert counts.activations == pytest.approx(peak, rel=0.05)
    assert not dist.is_initialized()


def test_bytes_are_told_apart_by_node():
    job = Job(shape_of(AutoConfig.for_model(**LLAMA | {"num_hidden_layers": 1})), devices=32)
    counts = count(job, Option.of(job, Layout(8, 4, "ring"), ZeroOptions(), LayerMemoryPolicy(False, 1), 2**15), 2**15)
    # Seven eighths of 1,024 tokens' q, k, v and output arrive three times. Of the three other shards' k and v, the
    # pieces that this one sees arrive twice, and the gradients of its own come back from the shards that see them.
    piece = 4096 * 2 * 128 * 2
    assert counts.inside_node == pytest.approx(3 * 7 / 8 * 1024 * (2 * 32 + 2 * 8) * 128 * 2, rel=0.001)
    assert counts.between_nodes == pytest.approx((2 * 5 + 4) * piece, rel=0.001)


EXPERTS = {"model_type": "qwen3_moe", "num_hidden_layers": 2, "head_dim": 128, "vocab_size": 8192}
LATENT = {"model_type": "deepseek_v3", "num_hidden_layers": 2, "first_k_dense_replace": 1, "n_routed_experts": 16}
HYBRID = {"model_type": "qwen3_5_text", "layer_types": ["linear_attention", "full_attention"], "vocab_size": 512}
INDEXED = {
    "model_type": "qwen4_text",
    "num_hidden_layers": 2,
    "layer_types": ["indexed_attention"] * 2,
    "vocab_size": 2048,
}
GEMMA4 = {"model_type": "gemma4_text", "num_hidden_layers": 6, "vocab_size": 8192}
ULYSSES, LEAN = Layout(8, 1), Layout(8, 1, head_chunks=4, overlap=False)


def case(name, config, layout, policy, tokens=2**18, marks=slow, **job):
    return pytest.param(config, layout, policy, tokens, job, id=name, marks=marks)


@pytest.mark.parametrize(
    ("config", "layout", "policy", "tokens", "options"),
    [
        case("tiles, offload, and one output kept", LLAMA, LEAN, LayerMemoryPolicy(True, 1, 3), marks=()),
        case("two layers keep everything", LLAMA, Layout(2, 4, "ring", 2), LayerMemoryPolicy(False, 4, 0, 2), marks=()),
        case("offload without tiles", LLAMA, Layout(1, 8, head_chunks=2), LayerMemoryPolicy(False, 4, 4)),
        case("deterministic", LLAMA, ULYSSES, LayerMemoryPolicy(False, 4), deterministic=True),
        case("a reference model", LLAMA, ULYSSES, LayerMemoryPolicy(False, 4), reference=True),
        case("experts", EXPERTS, Layout(4, 2), LayerMemoryPolicy(False, 2)),
        case("tiled experts", EXPERTS, LEAN, LayerMemoryPolicy(True, 2)),
        case("divided experts", EXPERTS, Layout(4, 2), LayerMemoryPolicy(False, 2), ep_size=8),
        case("LoRA on divided experts, tiled", EXPERTS, LEAN, LayerMemoryPolicy(True, 2), ep_size=8, lora_rank=16),
        case("compiled", LLAMA, ULYSSES, LayerMemoryPolicy(False, 4, 0, 2), compiles=True),
        case("latent attention", LATENT, Layout(8, 1, head_chunks=4), LayerMemoryPolicy(False, 2)),
        case("delta nets", HYBRID | {"num_hidden_layers": 2}, Layout(2, 1), LayerMemoryPolicy(False, 2), tokens=2**13),
        case("an indexer", INDEXED, Layout(1, 8), LayerMemoryPolicy(False, 2), tokens=2**17),
        case("two head widths", GEMMA4, Layout(4, 2), LayerMemoryPolicy(False, 6)),
    ],
)
def test_the_planner_is_within_10_percent_of_a_rehearsal(config, layout, policy, tokens, options):
    job = Job(verified(shape_of(AutoConfig.for_model(**config))), layout.size, **options)
    option = Option.of(job, layout, ZeroOptions(), policy, tokens)
    counts = count(job, option, tokens)
    print(f"predicted over rehearsed: {option.memory.activations / counts.activations:.3f}")
    assert option.memory.activations == pytest.approx(counts.activations, rel=0.1)
    if policy.offload_activations:
        assert option.memory.host == pytest.approx(counts.host, rel=0.1)


def test_the_command_counts_on_meta_and_measures_on_a_device(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    text_config(intermediate_size=1024).save_pretrained("tiny")
    words = ["plan", "tiny", "--tokens", "1K", "--devices", "2", "--size", "2", "--memory", "1GB", "--rehearse"]
    assert main([*words, "--cpu", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    rehearsal = found["rehearsal"]
    assert rehearsal["measured"]["peak"] == pytest.approx(rehearsal["peak"], rel=0.1)
    assert rehearsal["measured"]["tokens_per_second"] == pytest.approx(512 / rehearsal["measured"]["seconds"])
    assert sum(call["calls"] for call in rehearsal["calls"]) >= 4 and rehearsal["inside_node"] > 0

    assert main([*words, "--cpu", "--tokens", "64"]) == 0
    printed = capsys.readouterr().out
    assert "on meta tensors" in printed and "Communication and the optimizer's step are left out" in printed


def test_a_model_that_cannot_run_on_meta_says_so(tmp_path, monkeypatch, capsys):
    """Eager experts ask which of them have tokens, and that depends on the router's weights."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sp_train.cli.plan.current_device", lambda: torch.device("cpu"))
    Path("moe.json").write_text(json.dumps(EXPERTS | {"experts_implementation": "eager"}))
    assert main(["plan", "moe.json", "--tokens", "1K", "--devices", "2", "--memory", "80GB", "--rehearse"]) == 1
    printed = capsys.readouterr()
    assert "Recommended" in printed.out and "Qwen3MoeForCausalLM cannot run on meta tensors" in printed.err
    assert "depend on the weights" in printed.err
