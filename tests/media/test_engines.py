"""Two groups of two ranks under real engines, where the groups' batches differ in what they ask of the tower."""

from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import Trainer, TrainingArguments
from transformers.modeling_layers import GradientCheckpointingLayer

from sp_train.comm.groups import current_group
from sp_train.models.media import encoding
from tests.media.families import HEARING_FAMILIES, IMAGE, audio, image, padded, sample, video, vision_pair
from tests.support.parity import assert_exact, gradients
from tests.support.training import arguments, assert_same_training, fresh_engines, whole_weights, zero

pytestmark = pytest.mark.slow
RATE = 0.2


def steps(family):
    """For each step, each group's batch."""
    text, other_text = sample(family, 9, seed=1), sample(family, 2, seed=2)
    one_image = sample(family, 2, image(), 3, seed=3)
    frames = sample(family, 1, video(3), 4, seed=4)
    both = sample(family, 1, video(3), 2, image(2, 1), 3, seed=5)
    stray = sample(family, 6, seed=6)
    stray["input_ids"][0, 2] = IMAGE  # as a model may sample it
    if family in HEARING_FAMILIES:
        speech, everything = sample(family, 1, audio(431), 2, seed=7), sample(family, 2, audio(30), image(), 3, seed=8)
        return [(speech, both), (everything, stray), (other_text, speech), (frames, one_image)]
    return [(text, both), (one_image, stray), (other_text, text), (frames, one_image)]


def freeze_tower(model):
    model.requires_grad_(False)
    model.get_decoder().requires_grad_(True)
    return model


def wrap(engine, model):
    """The model to call, and its backward and step."""
    wrapped = model
    if engine == "ddp":  # a step with no image at all leaves the tower unused, as in a plain run
        wrapped = DistributedDataParallel(model, find_unused_parameters=True)
    elif engine == "fsdp":
        mesh = init_device_mesh("cpu", (4,))
        for module in (*(m for m in model.modules() if isinstance(m, GradientCheckpointingLayer)), model):
            fully_shard(module, mesh=mesh)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=RATE)
    if not engine.startswith("zero"):
        return wrapped, torch.Tensor.backward, optimizer.step

    import deepspeed

    sizes = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 1, "gradient_clipping": 0.0}
    wrapped, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=zero(int(engine[-1]), **sizes))
    assert wrapped.zero_optimization_stage() == int(engine[-1])
    return wrapped, wrapped.backward, wrapped.step


def train_plain(plain, batches):
    optimizer = torch.optim.SGD(plain.parameters(), lr=RATE)
    for pair in batches:
        for batch in pair:
            (plain(**batch).loss / 2).backward()
        optimizer.step()
        plain.zero_grad()


@mock.patch.object(encoding, "CPU_CHUNK", 200)  # a chunk for each piece, so that the groups need unequally many
def uneven_groups(engine, family, frozen=False, reentrant=None):
    fresh_engines()
    model, plain = vision_pair(family, prepare=freeze_tower if frozen else lambda model: model, size=2)
    start, batches = whole_weights(plain), steps(family)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    wrapped, backward, step = wrap(engine, model)
    for pair in batches:
        backward(wrapped(**pair[current_group().index]).loss)
        step()
        model.zero_grad()
    train_plain(plain, batches)
    assert_same_training(whole_weights(model), whole_weights(plain), start)

    wrapped.eval()
    with torch.no_grad():
        batch = batches[0][current_group().index]
        torch.testing.assert_close(wrapped(**batch).loss, plain(**batch).loss, rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("engine", "family", "options"),
    [
        ("ddp", "qwen3_vl", {}),
        ("fsdp", "qwen3_vl", {"reentrant": False}),
        ("fsdp", "smolvlm", {"frozen": True}),
        ("zero1", "qwen2_5_vl", {}),
        ("zero2", "qwen3_vl", {"reentrant": True}),
        ("zero2", "llava_onevision", {"reentrant": False}),
        ("zero2", "llava", {"frozen": True}),
        ("zero3", "qwen3_vl", {"reentrant": False}),
        ("zero3", "llava_onevision", {}),
        ("zero3", "idefics3", {"frozen": True, "reentrant": True}),
        ("zero3", "gemma4", {"reentrant": False}),
        ("zero3", "qwen3_omni_moe_thinker", {"reentrant": False}),
        ("zero2", "qwen2_5_omni_thinker", {"reentrant": False}),
        ("fsdp", "gemma4_unified", {}),
    ],
)
def test_text_only_group_beside_images_and_video(ranks, engine, family, options):
    ranks(4, uneven_groups, engine, family, **options)


def made_by_the_caller():
    """One group brings its own features or embeddings, and the other brings pixels."""
    model, plain = vision_pair("qwen3_vl", size=2)
    batch, text = sample("qwen3_vl", 2, image(2, 1), 3), sample("qwen3_vl", 7)
    with torch.no_grad():
        features = {"image": plain.model.get_image_features(batch["pixel_values"], batch["image_grid_thw"])}
        embedded = text | {"input_ids": None, "inputs_embeds": plain.get_input_embeddings()(text["input_ids"])}
    for other in (batch | {"pixel_values": None, "mm_encoder_outputs": features}, embedded):
        model(**(batch, other)[current_group().index]).loss.backward()
        assert all(parameter.grad is not None for parameter in model.model.visual.parameters())
        ((plain(**batch).loss + plain(**other).loss) / 2).backward()
        assert_exact(gradients(model, averaged=True), gradients(plain))
        model.zero_grad()
        plain.zero_grad()


def test_a_group_with_the_callers_features_beside_one_with_pixels(ranks):
    ranks(4, made_by_the_caller)


def text_only_job():
    model, plain = vision_pair("qwen3_vl", size=2)
    model.model.visual.register_forward_pre_hook(lambda *_: pytest.fail("the tower ran"))
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.5)
    wrapped = DistributedDataParallel(model, find_unused_parameters=True)
    wrapped(**sample("qwen3_vl", 9, seed=current_group().index)).loss.backward()
    optimizer.step()
    assert model.lm_head.weight in optimizer.state
    for parameter, original in zip(model.model.visual.parameters(), plain.model.visual.parameters(), strict=True):
        assert parameter not in optimizer.state
        assert torch.equal(parameter, original)


def test_a_tower_that_no_group_uses_is_not_decayed_and_gets_no_optimizer_state(ranks):
    ranks(4, text_only_job)


def with_trainer(folder):
    fresh_engines()
    model, plain = vision_pair("qwen2_5_vl", size=2)
    start, batches = whole_weights(plain), steps("qwen2_5_vl")
    options = {"per_device_train_batch_size": 1, "learning_rate": RATE, "lr_scheduler_type": "constant"}
    options |= {"train_sampling_strategy": "sequential", "average_tokens_across_devices": False}
    args = TrainingArguments(**arguments(folder, deepspeed=zero(3), **options))
    trainer = Trainer(model, args, padded, [batch for pair in batches for batch in pair])
    trainer.train()
    train_plain(plain, batches)
    assert_same_training(whole_weights(model), whole_weights(plain), start)

    args.__dict__["_setup_devices"] = torch.device("meta")  # a device that is not the host
    placed = trainer._prepare_inputs(batches[0][1])
    assert {key for key, value in placed.items() if not value.is_meta} == {"pixel_values", "pixel_values_videos"}


def test_the_trainer_under_zero3_leaves_pixels_on_the_host(ranks, tmp_path):
    ranks(4, with_trainer, tmp_path)
