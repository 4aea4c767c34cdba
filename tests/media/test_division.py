"""How the tower's work and the memory are divided."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import sp_train
from sp_train.batch.media import Outline, divide
from sp_train.models.media import attention, encoding
from tests.media.families import image, padded, sample, video, vision_config, vision_pair, watching
from tests.media.tiers import daily
from tests.support.parity import TINY, assert_same_step


def tower_of(model):
    return model.get_encoder("image")


def encoded_values(family, *parts):
    """How many pixel values this rank's tower is handed, and how many the batch has."""
    model, plain = vision_pair(family)
    batch, seen = sample(family, 2, *parts, 3), []

    def count(tower, args, kwargs):
        seen.append((args[0] if args else kwargs["pixel_values"]).numel())

    tower_of(model).register_forward_pre_hook(watching(count), with_kwargs=True)
    assert_same_step(model(**batch).loss, model, plain(**batch).loss, plain)
    return sum(seen), sum(value.numel() for key, value in batch.items() if key.startswith("pixel_values"))


@pytest.mark.parametrize(
    ("family", "world"),
    daily([("qwen2_5_vl", 2), ("qwen3_vl", 4), ("smolvlm", 4), ("llava_onevision", 2)], ("qwen2_5_vl", 2)),
)
def test_sixteen_frames_divide_evenly(ranks, family, world):
    for own, whole in ranks(world, encoded_values, family, video(16)):
        assert own * world == whole


def test_images_divide_by_patches_and_not_by_number(ranks):
    parts = image(1, 2), 1, image(2, 2), 1, image(3, 3), 1, image(1, 3)
    for own, whole in ranks(2, encoded_values, "qwen3_vl", *parts):
        assert own * 2 == whole


def test_no_rank_gets_more_than_the_mean_and_one_piece():
    generator = torch.Generator().manual_seed(0)
    for ranks in range(1, 9):
        costs = torch.randint(1, 1000, (5 * ranks - 4,), generator=generator)
        holders = divide([Outline("image", (cost,)) for cost in costs.tolist()], ranks).holders
        loads = torch.zeros(ranks).long().index_add(0, torch.tensor(holders), costs)
        assert loads.max() <= costs.sum() / ranks + costs.max()


class Watch(TorchDispatchMode):
    """Notes every floating-point tensor that an operator makes, views aside."""

    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if not operator.is_view:
            made = (x for x in tree_leaves(result) if isinstance(x, torch.Tensor) and x.is_floating_point())
            self.shapes.update(tuple(x.shape) for x in made)
        return result


def most_rows(model, batch, width):
    with Watch() as watch:
        model(**batch).loss.backward()
    return max(size for shape in watch.shapes if shape[-1:] == (width,) for size in shape)


def longest_tensors(family, name):
    config = vision_config(family, out_hidden_size=72)  # no other width is the same as the hidden states'
    config.text_config.hidden_size = 72
    config.text_config.num_attention_heads = 9
    model, plain = vision_pair(family, name, config=config)
    batch = sample(family, 30, video(16, 8, 8), 9, image(4, 8), 1, image(8, 4), 30)
    tokens = batch["input_ids"].shape[1]
    assert tokens // 4 > TINY["vocab_size"]
    if dist.get_rank() == 0:
        assert most_rows(plain, batch, 72) >= tokens  # the watch sees what it is there to see
    assert most_rows(model, batch, 72) <= tokens // 4 + 64  # a rank's share, and one frame


@pytest.mark.parametrize(("family", "name"), [("qwen2_5_vl", "sp_ulysses"), ("qwen3_vl", "sp_ring")])
@pytest.mark.slow
def test_no_rank_makes_a_whole_length_tensor(ranks, family, name):
    ranks(4, longest_tensors, family, name)


def copies_of_pixels(family):
    model, _ = vision_pair(family)
    batch = sample(family, 2, video(16), 3)
    (pixels,) = (value for key, value in batch.items() if key.startswith("pixel_values"))
    moved, to = [], torch.Tensor.to

    def note(tensor, *args, **kwargs):
        of_batch = tensor.untyped_storage().data_ptr() == pixels.untyped_storage().data_ptr()
        if of_batch and any(isinstance(value, torch.device) for value in (*args, *kwargs.values())):
            moved.append(tensor.numel())
        return to(tensor, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "to", note)
        model(**batch)
    assert sum(moved) * 4 == pixels.numel()


@pytest.mark.parametrize("family", ["qwen3_vl", "smolvlm"])
@pytest.mark.slow
def test_only_a_ranks_own_pixels_are_sent_to_its_device(ranks, family):
    ranks(4, copies_of_pixels, family)


def dropout_in_the_tower():
    model, _ = vision_pair("smolvlm", config=vision_config("smolvlm", attention_dropout=0.5))
    batch, features = sample("smolvlm", 2, image(1, 2), 3), []
    batch["pixel_values"][0, 1] = batch["pixel_values"][0, 0]
    del batch["pixel_attention_mask"]
    model.model.connector.register_forward_hook(watching(lambda module, args, output: features.append(output.detach())))
    batch["pixel_values"][0, 1, 0, 0, 0] += 1e-6  # or the two would be encoded by one rank
    model(**batch)
    model.eval()(**batch)
    return features, torch.get_rng_state()


def test_dropout_in_the_tower_differs_from_rank_to_rank(ranks):
    (first, first_state), (second, second_state) = ranks(2, dropout_in_the_tower)
    assert not torch.allclose(first[0], second[0])
    assert torch.allclose(first[1], second[1], atol=1e-5)
    assert torch.equal(first_state, second_state)


def test_equal_frames_go_to_the_ranks_in_runs():
    frames, other = Outline("video", (8, 24)), Outline("image", (20, 24))
    holders = divide([other, *[frames] * 13], 3).holders
    assert holders == [0, *[0] * 3, *[1] * 5, *[2] * 5]


def repeated(family, shares):
    """Two rows ask of one video, and a third of one that differs in a single value."""
    model, plain = vision_pair(family, share_prefixes=shares)
    first, other = sample(family, 1, video(8), 3), sample(family, 1, video(8), 3)
    (key,) = (key for key in first if key.startswith("pixel_values"))
    second = first | {"input_ids": torch.cat([first["input_ids"][:, :-1], torch.tensor([[7]])], 1)}
    other[key].view(-1)[-2] += 1
    batch, seen, tokens = padded([first, second, other]), [], []

    def count(tower, args, kwargs):
        seen.append((args[0] if args else kwargs["pixel_values"]).numel())

    tower_of(model).register_forward_pre_hook(watching(count), with_kwargs=True)
    model.get_decoder().layers[0].register_forward_pre_hook(lambda layer, args: tokens.append(args[0].shape[1]))
    assert_same_step(model(**batch).loss, model, plain(**batch).loss, plain)
    return sum(seen) / first[key].numel(), sum(tokens) / first["input_ids"].numel()


@pytest.mark.parametrize("family", daily(["qwen3_vl", "smolvlm", "llava_onevision"], "qwen3_vl"))
def test_a_frame_that_occurs_twice_is_encoded_once(ranks, family):
    videos, rows = map(sum, zip(*ranks(2, repeated, family, True), strict=True))
    assert videos == 1 + 1 / 8 and rows < 2.1


def test_share_prefixes_turns_that_off(ranks):
    assert [sum(values) for values in zip(*ranks(2, repeated, "qwen3_vl", False), strict=True)] == pytest.approx([3, 3])


def repeats_under_dropout():
    model, _ = vision_pair("smolvlm", config=vision_config("smolvlm", attention_dropout=0.5))
    batch, features = padded([sample("smolvlm", 2, image(), 3)] * 2), []
    model.model.connector.register_forward_hook(watching(lambda module, args, output: features.append(output.detach())))
    model(**batch)
    return features[0]


def test_repeats_are_encoded_apart_if_the_tower_drops_out(ranks):
    one, other = ranks(2, repeats_under_dropout)[0]
    assert not torch.allclose(one, other)


def kept_for_backward(family, frames):
    """The values that autograd saves inside the tower."""
    model, plain = vision_pair(family)
    model.activation_checkpointing_enable({"use_reentrant": False})
    batch, saved, inside = sample(family, 2, video(frames), 3), [], []
    tower_of(model).register_forward_pre_hook(watching(lambda *_: inside.append(True)))
    tower_of(model).register_forward_hook(watching(lambda *_: inside.clear()))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(encoding, "CPU_CHUNK", 400)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: (inside and saved.append(x.numel()), x)[1], lambda x: x
        ):
            loss = model(**batch).loss
        assert_same_step(loss, model, plain(**batch).loss, plain)
    return sum(saved)


@pytest.mark.parametrize("family", daily(["qwen3_vl", "gemma3"], "qwen3_vl"))
def test_the_tower_keeps_only_its_features_for_backward(ranks, family):
    assert all(ranks(2, kept_for_backward, family, 2))  # one chunk, so the count sees what it is there to see
    assert ranks(2, kept_for_backward, family, 16) == [0, 0]


def frozen_tower_wants_gradients():
    model, _ = vision_pair("gemma3")
    tower_of(model).requires_grad_(False)
    model.activation_checkpointing_enable({"use_reentrant": False})
    wanted = []
    tower_of(model).register_forward_hook(watching(lambda tower, args, output: wanted.append(output[0].requires_grad)))
    model(**sample("gemma3", 2, image(1, 2), 3)).loss.backward()
    assert model.model.multi_modal_projector.mm_input_projection_weight.grad.any()
    return wanted


def test_a_frozen_tower_runs_no_backward_under_checkpointing(ranks):
    assert ranks(2, frozen_tower_wants_gradients) == [[False], [False]]


def tower_kernel_calls(family):
    model, plain = vision_pair(family)
    batch = sample(family, 2, video(8, 3, 3), 1, image(2, 3), 3)
    with mock.patch.object(attention, "varlen_attention", wraps=attention.varlen_attention) as kernel:
        assert_same_step(model(**batch).loss, model, plain(**batch).loss, plain)
    sp_train.disable()
    tower_of(model)(batch["pixel_values"], batch["image_grid_thw"])  # it has its own attention back
    return [len(call.args[3]) for call in kernel.call_args_list]


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_a_tower_layer_makes_one_kernel_call_for_all_frames_and_windows(ranks, family):
    for segments in ranks(2, tower_kernel_calls, family):
        assert len(segments) == 2 and min(segments) >= 4
