"""Whole layers by tiles, against the unpatched model in one process."""

import copy
import logging
from contextlib import contextmanager
from unittest.mock import patch

import peft
import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import sp_train
from sp_train.errors import UnsupportedModelError
from sp_train.models.families.tested import FAMILIES
from sp_train.models.hooks import recomputation
from sp_train.models.sharding import sharding_of
from tests.families.configs import DENSE, EXPERTS, HYBRIDS, INDEXED, family_config, with_long_memory
from tests.media.families import CONFIGS as VISION
from tests.media.families import image, large_gemma4, sample, video, vision_pair
from tests.support.parity import (
    STRATEGIES,
    assert_exact,
    assert_same_step,
    build,
    check_cases,
    gradients,
    model_pair,
    text_batch,
    text_cases,
    text_config,
)
from tests.support.training import assert_same_training, fresh_engines, whole_weights, zero

TILED = {"tiled_layers": True, "tile_tokens": 6}
slow = pytest.mark.slow


@contextmanager
def tiled_runs():
    with patch.object(recomputation, "run_by_tiles", wraps=recomputation.run_by_tiles) as runs:
        yield runs


def config_of(family, **overrides):
    return (family_config if family in HYBRIDS | EXPERTS | INDEXED | DENSE else text_config)(family, **overrides)


def with_lora(model, targets=("q_proj", "v_proj", "down_proj"), **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, **options))


def each_family(family, attention):
    if family in VISION:
        model, plain = vision_pair(family, attention, config=large_gemma4() if family == "gemma4" else None, **TILED)
        # The plain GLM-4V takes no batch with both images and video.
        moving = [video(2)] if "depth" in VISION[family]["vision_config"] and family != "glm4v" else []
        batch = sample(family, 9, image(), 8, *moving, 7)
    else:
        model, plain = model_pair(config_of(family), attention, with_long_memory, **TILED)
        routes = hasattr(model, "router_aux_loss_coef")
        batch = text_batch([21, 9], side="left") | ({"output_router_logits": True} if routes else {})
    model.activation_checkpointing_enable()
    with tiled_runs() as runs:
        loss = model(**batch).loss
    assert runs.call_count == len(sharding_of(model).parts.layers)
    assert_same_step(loss, model, plain(**batch).loss, plain)


DAILY = ("qwen3_moe", "deepseek_v3", "qwen3_5_text", "qwen3_vl", "gpt_oss")
TILEABLE = [family for family, adapter in FAMILIES.items() if adapter.tiled_layers]


@pytest.mark.parametrize(
    ("family", "attention"),
    [
        pytest.param(family, STRATEGIES[index % 3], marks=() if family in DAILY else slow)
        for index, family in enumerate(TILEABLE)
    ],
)
def test_every_family_that_is_declared_tileable(ranks, family, attention):
    ranks(2, each_family, family, attention)


def each_batch(attention, checkpoints, settings):
    model, plain = model_pair(text_config("qwen3", tie_word_embeddings=True), attention, **TILED | settings)
    if checkpoints is not None:
        model.activation_checkpointing_enable(checkpoints)
    shared = text_batch([50, 44, 50])
    shared["input_ids"][:, :40] = shared["labels"][:, :40] = shared["input_ids"][0, :40].clone()
    cases = {name: case for name, case in text_cases().items() if name in ("holes", "two tokens", "packed")}
    check_cases(model, plain, cases | {"shared prefix": (shared, [shared])})
    with torch.no_grad():
        got, wanted = (m(shared["input_ids"][:1], output_hidden_states=True) for m in (model, plain))
    torch.testing.assert_close((got.logits, got.hidden_states), (wanted.logits, wanted.hidden_states))


@pytest.mark.parametrize(
    ("attention", "checkpoints", "settings"),
    [
        ("sp_ring", {"use_reentrant": False}, {"offload_activations": True}),
        pytest.param("sp_ulysses", {"use_reentrant": True}, {}, marks=slow),
        pytest.param("sp_ulysses", {"use_reentrant": False}, {"keep_attention": False}, marks=slow),
        pytest.param("sp_allgather", None, {}, marks=slow),
    ],
)
def test_padding_packing_and_shared_prefixes_under_any_checkpoint(ranks, attention, checkpoints, settings):
    ranks(2, each_batch, attention, checkpoints, settings)


def with_dropout():
    """The gate of Qwen3.5 is made before attention and used after it, so both passes must drop the same."""
    config = family_config("qwen3_5_text", attention_dropout=0.2, num_hidden_layers=1, layer_types=["full_attention"])
    model, _ = model_pair(config, "sp_ring", lambda model: with_lora(model, lora_dropout=0.5).double(), **TILED)
    model.activation_checkpointing_enable()
    row = {"input_ids": text_batch([26])["input_ids"]}
    attention, seen = model.get_decoder().layers[0], {"q_proj": [], "down_proj": []}
    for name, part in (("q_proj", attention.self_attn.q_proj), ("down_proj", attention.mlp.down_proj)):
        dropout = part.lora_dropout["default"]
        dropout.forward = lambda x, own=dropout.forward, masks=seen[name]: (masks.append((y := own(x)) == 0), y)[1]

    def loss():
        torch.manual_seed(3)
        return model(**row).logits.square().mean()

    loss()  # which tries the patches
    for masks in seen.values():
        masks.clear()
    loss().backward()
    for masks in seen.values():  # 13 tokens make 3 tiles, each with a mask of its own, whenever it runs
        tiles = [mask[0, :4] for mask in masks]
        assert all(torch.equal(mask, tiles[index % 3]) for index, mask in enumerate(tiles))
        assert not torch.equal(tiles[0], tiles[1])

    grads = gradients(model, averaged=True)
    norm = torch.stack([grad.norm() for grad in grads.values()]).norm()
    steps, slope = {name: 1e-3 * grad / norm for name, grad in grads.items()}, 1e-3 * norm
    losses = []
    for sign in (1, -2):
        for name, step in steps.items():
            model.get_parameter(name).data += sign * step
        losses.append(loss().detach())
    torch.testing.assert_close((losses[0] - losses[1]) / 2, slope, rtol=1e-3, atol=0)


def test_dropout_is_the_same_in_every_pass_and_its_gradient_is_the_slope(ranks):
    ranks(2, with_dropout)


def under_engine(engine, family, lora):
    """Two groups of one rank. By the default rule the first group's long row is tiled, and the second's is not."""
    fresh_engines()
    config = config_of(family, hidden_size=4, num_attention_heads=2, num_key_value_heads=2)
    prepare = with_lora if lora else lambda model: model
    # With LoRA and no checkpoint, nothing before the first layer needs a gradient.
    model, plain = model_pair(config, "sp_auto", prepare, size=1, tile_tokens=50, tiled_layers=lora or None)
    if not lora:
        model.activation_checkpointing_enable()
    start, wrapped = whole_weights(plain), model
    if engine == "ddp":
        wrapped = DistributedDataParallel(model)
    elif engine == "fsdp":
        for module in (*model.get_decoder().layers, model):
            fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    optimizer, plain_optimizer = (
        torch.optim.SGD([p for p in m.parameters() if p.requires_grad], lr=20 if lora else 0.5) for m in (model, plain)
    )
    backward, step = torch.Tensor.backward, optimizer.step
    if engine.startswith("zero"):
        import deepspeed

        one = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 1, "gradient_clipping": 0.0}
        wrapped, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=zero(int(engine[-1]), **one))
        backward, step = wrapped.backward, wrapped.step

    routing = {"output_router_logits": True} if family == "qwen3_moe" else {}
    batches, rank = [text_batch([130]) | routing, text_batch([30]) | routing], torch.distributed.get_rank()
    for _ in range(2):
        with tiled_runs() as runs:
            backward(wrapped(**batches[rank]).loss)
        assert runs.called == (rank == 0)
        step()
        model.zero_grad()
        (sum(plain(**batch).loss for batch in batches) / 2).backward()
        plain_optimizer.step()
        plain.zero_grad()
    assert_same_training(whole_weights(model), whole_weights(plain), start)


@pytest.mark.parametrize(
    ("engine", "family", "lora"),
    [
        ("zero2", "qwen3", False),
        ("zero3", "qwen3_moe", False),
        pytest.param("zero3", "llama", True, marks=slow),
        pytest.param("zero1", "llama", True, marks=slow),
        pytest.param("ddp", "qwen3_moe", False, marks=slow),
        pytest.param("fsdp", "llama", False, marks=slow),
    ],
)
def test_engines_where_only_one_group_tiles(ranks, engine, family, lora):
    ranks(2, under_engine, engine, family, lora)


def by_default():
    model, _ = model_pair(text_config(hidden_size=6), "sp_auto", tile_tokens=50)
    long = text_batch([200])  # a token attends to 100 keys, and 96 are enough

    def is_tiled(batch):
        with tiled_runs() as runs:
            model(**batch)
        return runs.called

    assert not is_tiled(long)
    with torch.no_grad():
        assert is_tiled(long)
    model.activation_checkpointing_enable()
    assert is_tiled(long)
    assert not is_tiled(text_batch([180, 180]))
    for layer in model.model.layers:
        layer.mlp.register_forward_hook(lambda *_: None)
    assert not is_tiled(long)


def test_the_default_tiles_long_documents_in_layers_that_recompute_anyway(ranks):
    ranks(2, by_default)


def refusals():
    model, _ = model_pair(text_config(), "sp_auto", **TILED)
    seen = []
    model.model.layers[1].self_attn.register_forward_hook(lambda _, args, output: seen.append(output[0].shape[1]))
    with tiled_runs() as runs:
        model(**text_batch([20])).loss.backward()
    assert (runs.call_count, seen) == (1, [10])
    sp_train.register_adapter("llama", sp_train.Adapter())
    with pytest.raises(UnsupportedModelError, match="not shown to give the same result by tiles"):
        sp_train.parallelize(build(text_config(), "sp_auto"))


def test_a_layer_with_a_hook_inside_runs_whole_and_an_untried_adapter_is_refused(ranks):
    ranks(2, refusals)


def checked(family, overrides):
    model, plain = model_pair(text_config(family, **overrides), "sp_ring", **TILED)
    batch = text_batch([21, 9])
    assert_same_step(model(**batch).loss, model, plain(**batch).loss, plain)


@slow
def test_a_model_outside_the_table_is_tiled_only_if_its_shrunken_copy_can_be(ranks):
    ranks(2, checked, "granite", {})
    ranks(2, not_tileable)


def not_tileable():
    """Gemma 4 hands each layer an embedding of its own for each token."""
    sp_train.enable(tiled_layers=True)
    config = text_config("gemma4_text", hidden_size_per_layer_input=4, vocab_size_per_layer_input=97)
    with pytest.raises(UnsupportedModelError, match="not shown to give the same result by tiles"):
        sp_train.parallelize(build(config, "sp_auto"))


def hooked_gradients(tiled_layers):
    model, plain = model_pair(text_config(), "sp_ulysses", tile_tokens=4, tiled_layers=tiled_layers)
    model.activation_checkpointing_enable()
    for parameter in (*model.parameters(), *plain.parameters()):
        parameter.register_hook(lambda grad: 3 * grad)
    batch = text_batch([30])
    with patch.object(logging.getLogger("sp_train"), "warning") as warning:
        for _ in range(2):
            assert_same_step(model(**batch).loss, model, plain(**batch).loss, plain)
    return [call.args[0].partition(",")[0] for call in warning.call_args_list]


@pytest.mark.parametrize("tiled_layers", [False, True])
def test_a_gradient_hook_runs_once_and_is_warned_of_once(ranks, tiled_layers):
    assert ranks(2, hooked_gradients, tiled_layers) == [["model.embed_tokens.weight has a gradient hook"], []]


def copied():
    model, plain = model_pair(text_config(), "sp_auto", **TILED)
    twin, batch = copy.deepcopy(model), text_batch([30])
    for m in (twin, plain):
        m(**batch).loss.backward()
    assert_exact(gradients(twin, averaged=True), gradients(plain))
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_deep_copy_tiles_its_own_layers(ranks):
    ranks(2, copied)
