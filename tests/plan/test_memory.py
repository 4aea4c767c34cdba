"""The planner's activation memory against that of real steps, counted in live tensor bytes."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from transformers.distributed import DistributedConfig

import sp_train
from scripts.bench import workloads
from scripts.bench.memory import held_bytes, peak_bytes
from sp_train.layout.placement import Layout
from sp_train.planning.activations import activations
from sp_train.planning.job import Job
from sp_train.planning.shape import shape_of
from tests.support.parity import text_config

CPU = torch.device("cpu")
SCALE = replace(workloads.SCALES["cpu"], hidden=128, mlp=448, dim=16, tower=(2, 32, 128, 2, 4), frame=8)
NARROW = {"intermediate_size": 128, "num_key_value_heads": 8}  # so that attention sets the peak
EXPERTS = {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}

# Name -> the layout, what differs from a Llama of SCALE, and what differs from the default job.
CASES = {
    "a wide, tiled MLP": (Layout(2, 1), {"intermediate_size": 2304}, {}),
    "a large vocabulary": (Layout(2, 1), {"vocab_size": 16000}, {}),
    "more layers, and norms on q and k": (Layout(1, 2), {"model_type": "qwen3", "num_hidden_layers": 5}, {}),
    "a mixture of experts": (Layout(2, 1), EXPERTS, {}),
    "divided experts": (Layout(2, 1), EXPERTS | {"num_experts_per_tok": 6}, {"ep_size": 2}),
    "bf16": (Layout(2, 1), {}, {"element_size": 2}),
    "LoRA": (Layout(2, 1), {}, {"lora_rank": 8}),
    "video": (Layout(2, 1), {"model_type": "qwen3_vl"}, {}),
    "video, with a frozen tower": (Layout(2, 1), {"model_type": "qwen3_vl"}, {"freeze_vision": True}),
    "head chunks": (Layout(2, 1, head_chunks=2), NARROW, {}),
    "tiled layers": (Layout(2, 1, head_chunks=4, overlap=False), {"intermediate_size": 2304}, {}),
    "Ulysses": (Layout(4, 1), NARROW, {}),
    "all-gather": (Layout(1, 4), NARROW, {}),
    "ring": (Layout(1, 4, "ring"), NARROW, {}),
    "two dimensions": (Layout(2, 2), NARROW, {}),
}


def measured_and_predicted(folder, layout, dimensions, options):
    tokens = (
        2048 if "ep_size" in options else 512
    ) * layout.size  # so that the weights which FSDP gathers count little
    if dimensions.get("model_type") == "qwen3_vl":
        config = workloads.qwen3_vl(SCALE)
        batch = workloads.video(config, tokens, SCALE.frame)
    else:
        config = text_config(**workloads.dimensions(SCALE, **dimensions))
        batch = workloads.text([tokens], config.vocab_size)
    share = float((batch["input_ids"] == workloads.MEDIA_TOKENS["video_token_id"]).float().mean())
    job = Job(shape_of(config), layout.size, cpu=True, media_share=share, **{"element_size": 4} | options)

    sp_train.enable(head_degree=layout.head_degree, head_chunks=layout.head_chunks, tiled_layers=not layout.overlap)
    model = workloads.build(config, f"sp_{layout.fetch}", CPU, {2: torch.bfloat16, 4: torch.float32}[job.element_size])
    if job.ep_size > 1:
        model.save_pretrained(folder)
        dist.barrier()
        division = DistributedConfig(fsdp_size=layout.size, ep_size=job.ep_size)
        options = {"attn_implementation": f"sp_{layout.fetch}", "distributed_config": division}
        model = type(model).from_pretrained(folder, **options).train()
        model.activation_checkpointing_enable()
    if job.freeze_vision:
        model.model.visual.requires_grad_(False)
    if job.lora_rank:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=job.lora_rank, target_modules="all-linear"))
    trained = [parameter for parameter in sp_train.parallelize(model).parameters() if parameter.requires_grad]
    assert sum(parameter.numel() for parameter in trained) == job.trained_parameters
    model(**batch).loss.backward()  # makes the gradients, which the planner counts apart, and fills the kernel's caches
    return peak_bytes(lambda: model(**batch).loss.backward(), CPU), activations(job, layout, tokens).peak


DAILY = ("a mixture of experts", "video")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in DAILY else pytest.mark.slow) for name in CASES]
)
def test_activation_memory_is_predicted_within_15_percent(ranks, tmp_path, name):
    measured, predicted = max(ranks(CASES[name][0].size, measured_and_predicted, tmp_path, *CASES[name]))
    print(f"{name}: measured {measured / 2**20:.2f} MiB, predicted {predicted / 2**20:.2f} MiB")
    assert predicted == pytest.approx(measured, rel=0.15)


def test_the_meter_counts_each_new_storage_once_until_it_is_freed():
    old = torch.ones(1000, requires_grad=True)

    def work():
        old.detach().view(10, 100).mul_(1)
        torch.zeros(3000)[:5].add_(1)  # freed at once
        return (old * 2).sin()[:1]  # autograd saves the product, and the view holds all of the sine

    assert (peak_bytes(work, CPU), held_bytes(work, CPU)) == (12000, 8000)
