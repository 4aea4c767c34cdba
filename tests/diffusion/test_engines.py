"""Two groups of two ranks train a diffusers model as one process does, under each engine."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import sp_train
from tests.diffusion.models import WAN, small
from tests.support.training import assert_same_training, fresh_engines, whole_weights, zero

pytestmark = pytest.mark.slow
RATE = 2.0


def loss_of(model, inputs, group):
    """The groups' videos differ in length, so one needs tiles and the other does not."""
    output = model(**inputs | {"hidden_states": inputs["hidden_states"][:, :, : 1 + 4 * group]}).sample
    return (output - 1).square().mean()


def train(engine, lora):
    import deepspeed
    from peft import LoraConfig

    fresh_engines()
    sp_train.enable(size=2, tile_tokens=16)
    sp_train.register_adapter(WAN, sp_train.Adapter())
    wan = small(WAN)
    plain, inputs = wan.model.train(), wan.cases["usual inputs"]
    if lora:
        plain.add_adapter(LoraConfig(r=4, target_modules=["net.0.proj", "net.2"], init_lora_weights=False))
    start, model = whole_weights(plain), sp_train.parallelize(copy.deepcopy(plain))
    if engine == "fsdp2":  # with PyTorch's own checkpoint around each block, as Accelerate sets it up
        mesh = init_device_mesh("cpu", (4,))
        for index, block in enumerate(model.blocks):
            model.blocks[index] = fully_shard(checkpoint_wrapper(block), mesh=mesh)
        fully_shard(model, mesh=mesh)
    else:
        model.enable_gradient_checkpointing()
    optimizer, reference = (
        torch.optim.SGD([p for p in m.parameters() if p.requires_grad], RATE) for m in (model, plain)
    )
    wrapped = DistributedDataParallel(model) if engine == "ddp" else model
    if engine.startswith("zero"):
        config = zero(int(engine[-1]), train_batch_size=2, gradient_accumulation_steps=1, gradient_clipping=0.0)
        del config["train_micro_batch_size_per_gpu"]
        wrapped, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for _ in range(2):
        loss = loss_of(wrapped, inputs, dist.get_rank() // 2)
        if engine.startswith("zero"):
            wrapped.backward(loss)
            wrapped.step()
        else:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        (sum(loss_of(plain, inputs, group) for group in range(2)) / 2).backward()
        reference.step()
        reference.zero_grad()
    trained = [name for name, p in plain.named_parameters() if p.requires_grad]
    got = {name.replace("._checkpoint_wrapped_module", ""): x for name, x in whole_weights(model).items()}
    assert_same_training(*({name: weights[name] for name in trained} for weights in (got, whole_weights(plain), start)))


@pytest.mark.parametrize(
    ("engine", "lora"), [("ddp", True), ("fsdp2", False), ("zero2", False), ("zero3", False), ("zero3", True)]
)
def test_two_groups_train_as_one_process_does(ranks, engine, lora):
    ranks(4, train, engine, lora)
