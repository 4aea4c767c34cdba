"""The way from rows to the model: the order of the micro-batches, and what the ranks of a group tell each other."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch.distributed as dist
from accelerate.data_loader import BatchSamplerShard, IterableDatasetShard
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, get_worker_info

import sp_train
from sp_train.batch.media import PixelShare
from sp_train.comm.broadcast import HostBroadcast
from sp_train.comm.groups import Group, current_group
from sp_train.data import DataError, DataOptions, prepare_data
from sp_train.data.encode import SampleEncoder
from sp_train.data.errors import BadRow
from sp_train.finetune.loader import Loader
from sp_train.finetune.samples import EpochOrder, StreamOrder, train_order
from sp_train.trainers.collator import MEDIA, BatchMedia
from sp_train.trainers.reading import with_pixels
from tests.data.helpers import chat, picture, write
from tests.support.processors import tiny_model, tiny_processor


@pytest.mark.parametrize("skipped", [0, 1, 3])
def test_an_epoch_is_dealt_as_accelerate_deals_it_but_nothing_is_repeated(skipped):
    for index in range(3):
        order = EpochOrder(Group(nodes=(0,), index=index, count=3), 19, 19, size=2, accumulation=2, skipped=skipped)
        dealt = BatchSamplerShard(BatchSampler(range(24), 2, drop_last=False), 3, index)
        assert list(order) == [[sample for sample in batch if sample < 19] for batch in dealt][skipped:]
        assert len(order) == 4


class Numbers(IterableDataset):
    """Seven in each epoch, which workers divide as they do a stream's rows."""

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        worker = get_worker_info()
        return iter(range(100 * self.epoch, 100 * self.epoch + 7)[slice(worker.id, None, worker.num_workers)])


class Repeated(IterableDataset):
    def __iter__(self):
        for epoch in range(20):
            (numbers := Numbers()).set_epoch(epoch)
            yield from numbers


@pytest.mark.slow
def test_a_stream_is_dealt_as_accelerate_deals_it_so_that_older_runs_resume():
    def batches(dataset, size):
        loader = DataLoader(dataset, size, num_workers=2, collate_fn=list, multiprocessing_context="fork")
        return [batch for batch, _ in zip(loader, range(9), strict=False)]

    dealt = batches(IterableDatasetShard(Repeated(), 2, num_processes=3, process_index=1), 2)
    ours = batches(StreamOrder(Group(nodes=(0,), index=1, count=3), Numbers(), size=2, skipped=3), None)
    assert ours == [[], [], [], *dealt[3:]]


def loaded(path, unreadable_on=None, **options):
    """The micro-batches' tokens, and how many of them the first rank had to send."""
    sp_train.enable()
    model = tiny_model("qwen3_vl")
    model.set_attn_implementation("sp_auto")
    data = prepare_data(path, tiny_processor("qwen3_vl"), DataOptions(**options))
    args = SimpleNamespace(per_device_train_batch_size=1, gradient_accumulation_steps=1, dataloader_drop_last=False)
    args.train_sampling_strategy, args.dataloader_num_workers = "sequential", 0
    args.dataloader_pin_memory = args.dataloader_persistent_workers = False
    args.dataloader_prefetch_factor = args.dataloader_multiprocessing_context = None
    loader = Loader(data, train_order(data.dataset, args, None), sp_train.parallelize(model), args)

    def encode(encoder, row, effort, real=SampleEncoder.__call__):
        if dist.get_rank() == unreadable_on and row.place.row == 2:
            raise BadRow("the disk went away")
        return real(encoder, row, effort)

    tokens = []
    sending = mock.patch.object(HostBroadcast, "__call__", autospec=True, side_effect=HostBroadcast.__call__)
    with mock.patch.object(SampleEncoder, "__call__", encode), sending as sent:
        for batch in loader:
            if MEDIA in batch:
                assert type(batch[MEDIA]) is BatchMedia
                share = with_pixels(batch)["pixel_values"]
                assert type(share) is PixelShare and list(share.pieces) == share.division.encoded_by(
                    current_group().rank
                )
            tokens.append(batch["input_ids"].shape[1])
    return tokens, sent.call_count


def refused(path):
    with pytest.raises(DataError, match=r"On rank 1: .*row 2: the disk went away"):
        loaded(path, unreadable_on=1)


def test_each_rank_collates_for_itself_unless_it_cannot_or_should_not(ranks, tmp_path):
    picture(40, 24).save(tmp_path / "a.png")
    picture(16, 32, seed=1).save(tmp_path / "b.png")
    path = write(tmp_path / "rows.jsonl", [chat("?" * count, "!", images=["a.png", "b.png"]) for count in (1, 2, 3)])
    (tokens, sent), other = ranks(2, loaded, path)
    assert (tokens, sent) == other and sent == 0 and tokens == [tokens[0] + more for more in range(3)]
    assert ranks(2, loaded, path, allow_remote=True) == [(tokens, 3)] * 2
    assert ranks(2, loaded, path, unreadable_on=0, skip_bad_rows=True) == [([tokens[0], 2, tokens[2]], 1)] * 2
    assert ranks(2, loaded, path, unreadable_on=1, skip_bad_rows=True) == [(tokens, 1)] * 2
    ranks(2, refused, path)
