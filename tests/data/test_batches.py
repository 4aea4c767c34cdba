"""Packing, cutting and collating, judged by real models; and the data sets under loaders and ranks."""

import gc
import pickle
import random
import sys
import tracemalloc
from unittest import mock

import datasets
import pytest
import torch
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

from sp_train.data import DataError, DataOptions, check
from sp_train.data.media import frames
from sp_train.data.packing import pack
from tests.data.helpers import assert_same, batches, chat, encode, prepare, processor, write, write_video
from tests.support.processors import VISION_FAMILIES, tiny_model


def mixed(folder):
    write_video(folder / "v.mp4")
    write_video(folder / "w.mp4", stamps=range(20))
    rows = [
        chat("No picture.", "None."),
        chat("<image>What?", "Noise.", image="a.png"),
        chat("<video>and<image>", "Grey.", "<video>Now?", "Less.", videos=["v.mp4", "w.mp4"], images=["b.png"]),
        chat("<image><image>Which?", "Both.", images=["b.png", "a.png"]),
    ]
    return write(folder / "mixed.jsonl", rows)


def numbered(folder, count):
    return write(folder / "n.jsonl", [chat(f"{number}?", "x" * (1 + number * 7 % 23)) for number in range(count)])


@pytest.mark.parametrize("name", VISION_FAMILIES)
@torch.no_grad()
def test_a_batch_gives_each_sample_the_logits_it_has_alone(folder, name):
    data = prepare(mixed(folder), name)
    model = tiny_model(name, processor(name)).eval()
    batch = data.collator(list(data.dataset))
    assert batch["attention_mask"].sum() == data.summary.tokens
    assert (batch["labels"] != -100).sum() == data.summary.labelled
    for item, logits in zip(data.dataset, model(**batch).logits, strict=True):
        alone = model(**data.collator([item])).logits[0]
        torch.testing.assert_close(logits[: len(alone)], alone)


@pytest.mark.parametrize("name", VISION_FAMILIES)
@torch.no_grad()
def test_a_packed_row_embeds_as_its_samples_do(folder, name):
    model = tiny_model(name, processor(name)).eval()
    alone = batches(mixed(folder), name)
    (packed,) = batches(folder / "mixed.jsonl", name, pack=2000)

    positions = packed.pop("position_ids")[0]
    assert positions.tolist() == [at for batch in alone for at in range(batch["input_ids"].numel())]
    assert (packed["labels"][0, positions == 0] == -100).all()
    for key in {"input_ids", "labels", "token_type_ids", "mm_token_type_ids"} & packed.keys():
        assert torch.equal(packed[key], torch.cat([batch[key] for batch in alone], dim=1))
    embeddings = [model(**batch, output_hidden_states=True).hidden_states[0] for batch in (packed, *alone)]
    torch.testing.assert_close(embeddings[0], torch.cat(embeddings[1:], dim=1))


def test_packing_keeps_every_sample_and_wastes_little():
    draw = random.Random(0)
    lengths = [min(4096, int(draw.lognormvariate(6, 1)) + 1) for _ in range(3000)]
    rows = list(pack(enumerate(lengths), 4096))
    assert sorted(number for row in rows for number in row) == list(range(3000))
    assert max(sum(lengths[number] for number in row) for row in rows) <= 4096
    assert sum(lengths) / (len(rows) * 4096) > 0.98


@pytest.mark.parametrize("name", ["smolvlm", "qwen2_5_vl", "gemma3"])
@torch.no_grad()
def test_a_cut_at_any_length_leaves_whole_images(folder, name):
    row = chat("<image>1?", "One.", "<image>2?", "Two.", images=["a.png", "b.png"])
    first = encode(folder, chat("<image>1?", "One.", image="a.png"), name)
    whole = encode(folder, row, name)
    labelled = (whole["labels"][0] != -100).nonzero()[:, 0].tolist()
    media = whole.keys() - {"input_ids", "labels", "attention_mask", "token_type_ids", "mm_token_type_ids"}
    data = prepare(folder / "one.jsonl", name, max_length=labelled[0] + 1, too_long="cut")
    for limit in range(labelled[0] + 1, whole["input_ids"].numel()):
        data.collator.encoder.options = DataOptions(max_length=limit, too_long="cut")  # a new check each time is slow
        batch = data.collator([data.dataset[0]])
        end = max(at for at in labelled if at < limit) + 1
        source = first if end <= first["input_ids"].numel() else whole
        assert_same(batch, {key: source[key] if key in media else whole[key][:, :end] for key in whole})
    with pytest.raises(DataError, match="1 dropped as too long"):
        prepare(folder / "one.jsonl", name, max_length=labelled[0], too_long="cut")


def test_long_samples_are_dropped_or_cut_and_counted(folder):
    path = write(folder / "x.jsonl", [{"text": "x" * length} for length in (9, 10, 30, 4)])  # and an end token each
    for options, lengths, counts in [
        ({"max_length": 10}, [10, 5], (2, 0)),
        ({"max_length": 10, "too_long": "cut"}, [10, 10, 10, 5], (0, 2)),
        ({"pack": 16}, [10, 16], (1, 0)),
    ]:
        summary = prepare(path, "qwen2", **options).summary
        assert (summary.dropped, summary.cut) == counts
        assert [batch["input_ids"].numel() for batch in batches(path, "qwen2", **options)] == lengths


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_workers_and_pickling_change_nothing(folder, streaming, suffix):
    path = numbered(folder, 20)
    expected = batches(path, "qwen2", pack=128)
    if suffix == ".parquet":
        rows = [row.load() for (row,) in prepare(path, "qwen2").dataset]
        datasets.Dataset.from_list(rows).to_parquet(path := folder / "n.parquet")
    data = pickle.loads(pickle.dumps(prepare(path, "qwen2", pack=128, streaming=streaming)))
    loader = DataLoader(data.dataset, collate_fn=data.collator, num_workers=2, multiprocessing_context="fork")
    for batch, same in zip(loader, expected, strict=True):
        assert_same(batch, same)


@pytest.mark.parametrize("streaming", [False, True])
def test_the_stock_trainer_resumes_to_the_same_weights(folder, streaming):
    def train(checkpoint=None):
        data = prepare(numbered(folder, 12), "qwen2", streaming=streaming)
        model = tiny_model("qwen2", processor("qwen2"))
        args = TrainingArguments(
            folder.parent / "run",
            max_steps=4,
            save_steps=2,
            per_device_train_batch_size=2,
            optim="sgd",
            learning_rate=0.1,
            use_cpu=True,
            disable_tqdm=True,
        )
        Trainer(model, args, train_dataset=data.dataset, data_collator=data.collator).train(checkpoint)
        return model.state_dict()

    unbroken = train()
    assert not torch.equal(unbroken["lm_head.weight"], tiny_model("qwen2").lm_head.weight)
    torch.testing.assert_close(train(str(folder.parent / "run" / "checkpoint-2")), unbroken, rtol=0, atol=0)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_video_is_decoded_once_and_only_for_a_batch(folder, streaming):
    with mock.patch.object(frames, "_decode_track", wraps=frames._decode_track) as decode:
        data = prepare(mixed(folder), "qwen2_5_vl", streaming=streaming, pack=2000)
        items = list(data.dataset)
        assert decode.call_count == 0
        data.collator(items)
        assert [call.args[0].file.content.name for call in decode.call_args_list] == ["v.mp4", "w.mp4"]


@pytest.mark.slow
@pytest.mark.parametrize("array", [False, True])
def test_memory_does_not_grow_with_the_rows(folder, array):
    def held_and_peak(count):
        rows = ['{"text": "a few words", "padding": "' + "x" * 5000 + '"}'] * count
        write(folder / "x.json", ["[", *(row + "," for row in rows), "]"] if array else rows)
        tracemalloc.start()
        try:
            data = prepare(folder / "x.json", "qwen2", pack=32)
            assert data.summary.samples == count
            gc.collect()
            sys._clear_type_cache()  # it keeps up to 4,096 attribute names alive
            return tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()

    held_and_peak(1)
    (few, _), (many, peak) = held_and_peak(100), held_and_peak(1100)
    assert many - few < 1000 * 8  # less than one pointer a row
    assert peak < (folder / "x.json").stat().st_size / 10


def _prepare_on_rank(paths, **options):
    with mock.patch.object(check, "check_row", wraps=check.check_row) as check_row:
        try:
            data = prepare(paths[torch.distributed.get_rank()], "qwen2", **options)
        except DataError as error:
            return str(error)
    measured = sum(call.args[2] == "measure" for call in check_row.call_args_list)
    return measured, data.summary, [[row.place for row in item] for item in data.dataset]


def test_ranks_share_the_check_and_agree(folder, ranks):
    path = numbered(folder, 150)
    alone = prepare(path, "qwen2", pack=128, max_length=44)
    assert alone.summary.dropped > 0
    expected = (75, alone.summary, [[row.place for row in item] for item in alone.dataset])
    assert ranks(2, _prepare_on_rank, [path, path], pack=128, max_length=44) == [expected] * 2


def test_a_fault_that_one_rank_sees_is_raised_on_all(folder, ranks):
    good, bad = numbered(folder, 3), write(folder / "bad.jsonl", [chat("a", "b"), chat("?")])
    for paths, message in [
        ([bad, bad], "bad.jsonl, row 2: no answer"),
        ([good, folder / "gone.jsonl"], "On rank 1: "),
        ([good, bad], "Ranks 0 and 1 read different data"),
    ]:
        first, second = ranks(2, _prepare_on_rank, paths)
        assert first == second
        assert message in first
