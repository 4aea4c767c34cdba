"""transformers' expert parallelism and FSDP2 beside sp_train, against the plain model in one process."""

from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
from transformers.distributed import DistributedConfig
from transformers.distributed.expert_parallel import AllToAllEP

import sp_train
from sp_train.comm.groups import current_group
from tests.families.configs import family_config, slow, with_long_memory
from tests.support.parity import assert_exact, build, packed, plain_loss, text_batch
from tests.support.training import arguments, assert_same_training, collate, fresh_engines, samples, whole_weights

FAMILIES = {
    "qwen3_moe": {"num_experts": 8, "output_router_logits": True},
    "deepseek_v3": {},  # latent attention, a dense layer and shared experts
    "gpt_oss": {"num_local_experts": 4, "tie_word_embeddings": True},  # biases, sinks and windows
    "qwen3_next": {"num_experts": 4},
}


def saved(folder, family, **overrides):
    with_long_memory(build(family_config(family, **FAMILIES[family] | overrides))).save_pretrained(folder)
    return folder


def divided(folder, attention, ep_size):
    division = DistributedConfig(fsdp_size=dist.get_world_size(), ep_size=ep_size)
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation=attention, distributed_config=division)


def compare(model, plain, batches):
    """`batches` has, for each group, its batch and what the plain model runs in its place."""
    losses = [plain_loss(plain, parts) for _, parts in batches]
    output = model(**batches[current_group().index][0])
    assert output.logits is None  # FSDP's hooks on the output layer do not bring whole logits back
    torch.testing.assert_close(output.loss, losses[current_group().index], rtol=1e-5, atol=1e-7)
    output.loss.backward()
    torch.stack(losses).mean().backward()
    assert_exact(
        {name: weight.grad.full_tensor() for name, weight in model.named_parameters()},
        {name: weight.grad for name, weight in plain.named_parameters()},
    )
    model.zero_grad()
    plain.zero_grad()


def steps(folder, attention, size, ep_size, **settings):
    sp_train.enable(size=size, tile_tokens=5, **settings)
    model = sp_train.parallelize(divided(folder, attention, ep_size)).train()
    plain = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").train()
    groups = range(current_group().count)
    padded = [text_batch([29 - 9 * group, 3, 14], seed=group) for group in groups]
    compare(model, plain, [(batch, [batch]) for batch in padded])

    model.activation_checkpointing_enable()
    if not getattr(plain.config, "output_router_logits", False):  # that loss is the whole row's, and no document's
        documents = [[text_batch([length + group], seed=length) for length in (19, 2, 11)] for group in groups]
        compare(model, plain, [(packed(parts), parts) for parts in documents])

    # Two tokens choose too few experts to reach every rank, and on four ranks some have no token of their own.
    received, dispatch = [], AllToAllEP._dispatch_tokens

    def noted(*args):
        rows, *rest = dispatch(*args)
        received.append(len(rows))
        return rows, *rest

    with patch.object(AllToAllEP, "_dispatch_tokens", noted):
        compare(model, plain, [(batch, [batch]) for batch in [text_batch([2]) for _ in groups]])
    return min(received)


@pytest.mark.parametrize(
    ("family", "attention", "world", "size", "ep_size"),
    [
        ("qwen3_moe", "sp_ulysses", 2, 2, 2),
        slow("qwen3_moe", "sp_allgather", 4, 2, 4),
        slow("deepseek_v3", "sp_ring", 4, 4, 2),
        slow("gpt_oss", "sp_auto", 4, 2, 2),
        slow("qwen3_next", "sp_auto", 2, 2, 2),
    ],
)
def test_loss_and_gradients_are_exact(ranks, tmp_path, family, attention, world, size, ep_size):
    ranks(world, steps, saved(tmp_path, family), attention, size, ep_size)


@pytest.mark.parametrize(("world", "size"), [(2, 2), slow(4, 4)])
def test_ranks_whose_experts_receive_no_tokens(ranks, tmp_path, world, size):
    """The routers' bias sends every token to the first two experts, and both are on the first rank."""
    model = build(family_config("deepseek_v3"))
    model.model.layers[1].mlp.gate.e_score_correction_bias[:2] = 10
    model.save_pretrained(tmp_path)
    first, *others = ranks(world, steps, tmp_path, "sp_auto", size, world)
    assert first > 0 and not any(others)


def trained(folder, size):
    fresh_engines()
    sp_train.enable(size=size)
    rows, clip = samples(8), 0.3
    options = arguments(folder / "out", max_grad_norm=clip, gradient_accumulation_steps=2, lr_scheduler_type="constant")
    options |= {"per_device_train_batch_size": 2 // current_group().count, "train_sampling_strategy": "sequential"}
    model = divided(folder, "sp_auto", 2)
    trainer = Trainer(model, TrainingArguments(**options), collate, rows)
    trainer.train()

    plain = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").train()
    start, optimizer, norms = whole_weights(plain), torch.optim.SGD(plain.parameters(), options["learning_rate"]), []
    for step in (rows[:4], rows[4:]):
        plain(**collate(step)).loss.backward()
        norms.append(float(torch.nn.utils.clip_grad_norm_(plain.parameters(), clip)))
        optimizer.step()
        optimizer.zero_grad()
    assert min(norms) > 2 * clip
    assert [float(entry["grad_norm"]) for entry in trainer.state.log_history[:2]] == pytest.approx(norms, rel=1e-5)
    assert_same_training(whole_weights(model), whole_weights(plain), start)


@pytest.mark.parametrize("world", [2, slow(4)], ids=["one group", "two groups"])
def test_the_stock_trainer_clips_as_one_process_does(ranks, tmp_path, world):
    ranks(world, trained, saved(tmp_path, "qwen3_moe", output_router_logits=False), 2)


@pytest.mark.slow
def test_tiled_layers_are_exact_on_groups_with_unequally_many_tiles(ranks, tmp_path):
    ranks(2, steps, saved(tmp_path, "qwen3_moe"), "sp_auto", 1, 2, tiled_layers=True, offload_activations=True)
