"""How pixels get to the rank that encodes them: read there, or sent there by the rank that has read them."""

import gc
import random
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
from transformers import Trainer, TrainingArguments

import sp_train
from sp_train.batch.media import DividedPixels, PixelShare
from sp_train.data import DataError, DataOptions, prepare_data
from sp_train.data.media.vision import Vision
from sp_train.models.sharding import sharding_of
from sp_train.trainers.collator import DividedCollator
from sp_train.trainers.reading import with_pixels
from tests.data.helpers import assert_same, chat, picture, write
from tests.media.families import image, padded, sample, video, vision_pair
from tests.media.tiers import daily, in_turn
from tests.support.parity import assert_same_step
from tests.support.processors import VISION_FAMILIES, tiny_model, tiny_processor
from tests.support.training import arguments, assert_same_training, fresh_engines, whole_weights
from tests.support.videos import count_decoded, write_video

RATE = 0.2


def trainer_for(model, folder, dataset, collator, kind=Trainer, **options):
    fresh_engines()
    fixed = {"learning_rate": RATE, "lr_scheduler_type": "constant", "train_sampling_strategy": "sequential"}
    fixed |= {"remove_unused_columns": False, "ddp_find_unused_parameters": True}
    return kind(model, TrainingArguments(**arguments(folder, **fixed | options)), collator, dataset)


def train_plain(plain, batches):
    optimizer = torch.optim.SGD(plain.parameters(), lr=RATE)
    for batch in batches:
        plain(**batch).loss.backward()
        optimizer.step()
        plain.zero_grad()
    return whole_weights(plain)


def values_of(batch, modalities=("image", "video")):
    pixels = next(value for value in batch.values() if isinstance(value, DividedPixels))
    pieces = [piece for piece in pixels.share.pieces.values() if piece.modality in modalities]
    return sum(piece.pixels.untyped_storage().nbytes() // 4 for piece in pieces)


# The user's own collator


def own_collator(family, folder):
    model, plain = vision_pair(family)
    rows = [sample(family, 2, video(4), 3, seed=1), sample(family, 1, image(2, 1), 2, video(4), 2, seed=2)]
    start, whole = whole_weights(plain), padded(rows)
    trainer = trainer_for(model, folder, rows, padded)
    (batch,) = trainer.get_train_dataloader()
    held = values_of(batch)
    for key, tensor in whole.items():  # other code gets the whole, as it would on one device
        assert batch[key].shape == tensor.shape
        assert torch.equal(torch.cat([batch[key]]), tensor) and torch.equal(batch[key].to("cpu")[:1], batch[key][:1])
    trainer.train()
    assert_same_training(whole_weights(model), train_plain(plain, [whole]), start)
    return held, sum(int(value.count_nonzero()) for key, value in whole.items() if key.startswith("pixel_values"))


@pytest.mark.parametrize("family", daily(["qwen3_vl", "smolvlm", "llava_onevision"], "qwen3_vl"))
def test_the_reading_rank_sends_each_rank_only_its_pieces(ranks, family, tmp_path):
    (first, whole), (second, _) = ranks(2, own_collator, family, tmp_path)
    assert first + second == whole and abs(first - second) <= whole / 8


class Peeking(Trainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        if dist.get_rank() == 0:
            self.seen = inputs["pixel_values"].sum()
        return super().compute_loss(model, inputs, *args, **kwargs)


def peeking(folder):
    rows = [sample("gemma3", 2, image(2, 2), 3)]
    trainer = trainer_for(vision_pair("gemma3")[0], folder, rows, padded, Peeking)
    trainer.train()
    assert dist.get_rank() > 0 or trainer.seen == rows[0]["pixel_values"].sum()


def test_a_users_own_step_may_look_at_the_pixels_on_one_rank(ranks, tmp_path):
    ranks(2, peeking, tmp_path)


def draws_after_loading(folder):
    def augmenting(rows):
        return padded(rows) | {"drawn": [random.random(), np.random.rand(), float(torch.rand(()))]}

    trainer = trainer_for(vision_pair("gemma3")[0], folder, [sample("gemma3", 5)] * 4, augmenting)
    return [(random.random(), np.random.rand(), float(torch.rand(()))) for _ in trainer.get_train_dataloader()]


def test_a_groups_random_states_stay_equal(ranks, tmp_path):
    first, second = ranks(2, draws_after_loading, tmp_path)
    assert first == second and first[0] != first[1]


# Divided reading


def noise(stamp, width, height):
    return np.array(picture(width // 8, height // 8, stamp).resize((width, height)))


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    write_video(folder / "long.mp4", range(320), g="20", draw=noise, qmin="20", qmax="20")
    write_video(folder / "short.mkv", range(1000, 1070), size=(32, 32), draw=noise)
    picture(40, 24, seed=1).save(folder / "a.png")
    picture(16, 32, seed=2).save(folder / "b.jpg")
    return folder


def divided(family, data, folder, threads=2, training=(), **options):
    """A Trainer that reads as `finetune` does, the plain model, and the data."""
    sp_train.enable()
    model, plain = tiny_model(family), tiny_model(family)
    model.set_attn_implementation("sp_auto")
    data = prepare_data(data, tiny_processor(family), DataOptions(**options))
    return (
        trainer_for(model, folder, data.dataset, DividedCollator(data.collator, threads), **dict(training)),
        plain,
        data,
    )


def same_as_one_process(family, path, folder, **options):
    training = {"dataloader_num_workers": 1, "dataloader_multiprocessing_context": "fork"}  # as under a launcher
    trainer, plain, data = divided(family, path, folder, training=training, max_frames=7, **options)
    items = list(data.dataset)
    wholes = [data.collator(items[:2]), data.collator(items[2:])]
    media = sharding_of(trainer.model).adapter.media
    for batch, whole in zip(map(with_pixels, trainer.get_train_dataloader()), wholes, strict=True):
        kept = [key for key in whole if not key.startswith("pixel_") and key != "input_features"]
        assert batch.keys() == whole.keys()
        assert_same({key: batch[key] for key in kept}, {key: whole[key] for key in kept})
        share, pieces = (
            next(x for x in batch.values() if isinstance(x, PixelShare)),
            media.pieces(plain.model, whole),
        )
        assert list(share.division.outlines) == [piece.outline for piece in pieces]
        assert list(share.pieces) == share.division.encoded_by(dist.get_rank())
        for index, original in enumerate(share.division.originals):
            assert original not in share.pieces or torch.equal(share.pieces[original].pixels, pieces[index].pixels)
    start = whole_weights(plain)
    trainer.train()
    assert_same_training(whole_weights(trainer.model), train_plain(plain, wholes), start)


@pytest.mark.parametrize(
    "family", ["qwen3_vl", *in_turn({*VISION_FAMILIES, "gemma4", "muse_glimmer"} - {"qwen3_vl"}, 2)]
)
def test_divided_reading_gives_the_ids_pixels_and_weights_of_one_process(ranks, media, family, tmp_path):
    rows = [
        chat("<video>and<image>", "Noise.", "<video>Now?", "More.", videos=["long.mp4", "short.mkv"], image="a.png"),
        chat("<image><image>Which?", "Both.", images=["b.jpg", "a.png"]),
        chat("No picture.", "None."),
        chat("<image>One?", "Yes.", image="b.jpg"),
    ]
    ranks(2, same_as_one_process, family, write(media / f"{family}.jsonl", rows), tmp_path)


def changed_after_loading(path, folder):
    trainer, plain, data = divided("qwen3_vl", path, folder, training={"kind": Peeking})
    whole = data.collator(list(data.dataset))
    trainer.train()
    assert dist.get_rank() > 0 or trainer.seen == whole["pixel_values"].sum()

    (batch,) = trainer.get_train_dataloader()
    for each in (trainer.model, plain):
        each.load_state_dict(trainer.model.state_dict())
        each.model.visual.merger.register_forward_hook(lambda module, args, features: features - features.mean(0))
    assert_same_step(trainer.model(**with_pixels(batch)).loss, trainer.model, plain(**whole).loss, plain)


def test_a_users_step_and_a_changed_tower_get_whole_pixels(ranks, media, tmp_path):
    rows = [chat("<image><image>Which?", "Both.", images=["b.jpg", "a.png"])]
    ranks(2, changed_after_loading, write(media / "two.jsonl", rows), tmp_path)


def frames_decoded(path, folder):
    trainer, *_ = divided("qwen3_vl", path, folder, threads=1, training={"per_device_train_batch_size": 3})
    with pytest.MonkeyPatch.context() as patch:
        decoded = count_decoded(patch.setattr)
        (batch,) = map(with_pixels, trainer.get_train_dataloader())
    return decoded, len(batch["pixel_values_videos"].pieces)


@pytest.mark.parametrize("world", daily([2, 4], 2))
def test_a_rank_decodes_its_own_stretch_once_for_all_questions(ranks, media, world, tmp_path):
    rows = [chat(f"Question {number}?", "Noise.", video="long.mp4") for number in range(3)]
    for decoded, pieces in ranks(world, frames_decoded, write(media / "questions.jsonl", rows), tmp_path):
        assert pieces == 16 // world
        assert decoded == sorted(set(decoded))
        assert (decoded[-1] - decoded[0]) / 1024 < 320 / world + 20  # in frames; a keyframe comes every 20


def most_pieces_alive(path, folder, accumulation):
    training = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": accumulation}
    trainer, *_ = divided("qwen2_5_vl", path, folder, training=training, max_frames=8)
    made, alive, read = [], [], Vision.read

    def noting(vision, specs):
        for tensors in read(vision, specs):
            made.append(weakref.ref(tensors["pixel_values_videos"].untyped_storage()))
            alive.append(sum(storage() is not None for storage in list(made)))
            yield tensors

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Vision, "read", noting)
        gc.disable()  # gigabytes must not wait for the collector
        try:
            trainer.train()
        finally:
            gc.enable()
    return len(made), max(alive)


@pytest.mark.parametrize("accumulation", daily([1, 8], 8))
def test_a_rank_holds_two_micro_batches_whatever_the_accumulation(ranks, media, accumulation, tmp_path):
    path = write(media / "eight.jsonl", [chat("What?", "Noise.", video="long.mp4")] * 8)
    for made, alive in ranks(2, most_pieces_alive, path, tmp_path, accumulation):
        assert made == 8 * 2 and alive <= 2 * 2


def with_a_late_fault(path, folder, skip):
    trainer, plain, data = divided("qwen3_vl", path, folder, skip_bad_rows=skip)
    if not skip:
        with pytest.raises(DataError, match=r"row 2: video 'damaged.mp4' is broken.*--skip-bad-rows"):
            trainer.train()
        return
    start = whole_weights(plain)
    trainer.train()
    assert_same_training(whole_weights(trainer.model), train_plain(plain, [data.collator([data.dataset[0]])]), start)


@pytest.mark.parametrize("skip", [False, True])
def test_a_fault_in_the_last_ranks_frames_is_raised_or_skipped_on_all(ranks, media, skip, tmp_path):
    data = bytearray((media / "long.mp4").read_bytes())
    end = data.index(b"moov") - 4
    data[end * 4 // 5 : end] = bytes(end - end * 4 // 5)
    (media / "damaged.mp4").write_bytes(data)
    rows = [chat("What?", "Noise.", video="short.mkv"), chat("And?", "Lost.", video="damaged.mp4")]
    ranks(2, with_a_late_fault, write(media / "damaged.jsonl", rows), tmp_path, skip)
