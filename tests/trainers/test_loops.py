"""`parallelize` in a hand-written loop: two groups of two ranks, against one process with both groups' batches."""

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import sp_train
from sp_train.models.loss.logits import is_hooked
from tests.models.test_text_models import with_lora
from tests.support.parity import build, text_config
from tests.support.training import assert_same_training, collate, fresh_engines, samples, whole_weights, zero

RATE = 0.5


def slowly(*engines):
    return [pytest.param(engine, marks=pytest.mark.slow) for engine in engines]


def loop(engine, lora):
    fresh_engines()
    sp_train.enable(size=2, tile_tokens=4)
    config, data = text_config(), samples(12)
    adapt = with_lora if lora else lambda model: model
    model, plain = adapt(sp_train.parallelize(build(config, "sp_auto"))), adapt(build(config))
    start = whole_weights(plain)
    model.gradient_checkpointing_enable()

    wrapped = model
    if engine == "ddp":
        wrapped = DistributedDataParallel(model)
    elif engine.startswith("fsdp"):
        layers, mesh = model.get_decoder().layers, init_device_mesh("cpu", (4,))
        if engine == "fsdp with torch's checkpoints":
            model.gradient_checkpointing_disable()
            for index, layer in enumerate(layers):
                layers[index] = checkpoint_wrapper(layer)
        for module in (*layers, model.get_output_embeddings(), model):
            fully_shard(module, mesh=mesh)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=RATE)
    backward, step = torch.Tensor.backward, optimizer.step
    if engine.startswith("zero"):
        import deepspeed

        # Four distinct samples a step: the engine is left to work out the accumulation.
        settings = zero(int(engine[-1]), train_batch_size=4, train_micro_batch_size_per_gpu=2, gradient_clipping=0.0)
        del settings["gradient_accumulation_steps"]
        wrapped, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)
        backward, step = wrapped.backward, wrapped.step

    for batch in DataLoader(data, 2, sampler=sp_train.group_sampler(data, shuffle=False), collate_fn=collate):
        backward(wrapped(**batch).loss)
        step()
        model.zero_grad()

    optimizer = torch.optim.SGD(plain.parameters(), lr=RATE)
    for first in range(0, len(data), 4):
        for group in range(2):
            (plain(**collate(data[first + group : first + 4 : 2])).loss / 2).backward()
        optimizer.step()
        plain.zero_grad()
    weights = {name.replace("_checkpoint_wrapped_module.", ""): w for name, w in whole_weights(model).items()}
    assert not is_hooked(model.get_output_embeddings())  # an engine's hooks must not cost the tiled loss
    assert_same_training(weights, whole_weights(plain), start)


@pytest.mark.parametrize("engine", ["ddp", "fsdp", "zero2", *slowly("fsdp with torch's checkpoints", "zero1", "zero3")])
def test_full_training(ranks, engine):
    ranks(4, loop, engine, lora=False)


@pytest.mark.parametrize("engine", ["zero3", *slowly("fsdp", "zero1", "zero2")])
def test_lora_on_the_tiled_head_and_mlp(ranks, engine):
    ranks(4, loop, engine, lora=True)
