"""What one decoder layer costs a GPU, counted through the real code at full size. The times are modelled."""

import pytest
import torch

from scripts.bench.counts import ONE_DOCUMENT, PACKED, against_recomputing_peer, layer_work
from sp_train.planning.rehearsal.device import meta_accelerator
from sp_train.planning.rehearsal.work import MEMORY_RATE


def test_the_meter_counts_launches_bytes_uploads_and_waits():
    x = torch.empty(4096, 1024, dtype=torch.bfloat16, device="meta")
    with meta_accelerator() as meter:
        x[:2048].add_(x[2048:])
        x @ x.T
        x[torch.tensor([3, 1])]  # the index is uploaded, and the host waits for that
        index = torch.arange(5).to("meta", non_blocking=True)
        int(index[2])
    work = meter.work
    assert (work.launches, work.uploads, work.waits) == (3, 2, 2)
    assert work.bytes == 3 * x.nbytes / 2 + 2 * 2 * 2048
    assert work.seconds == pytest.approx(2 * 4096**2 * 1024 / 650e12 + work.bytes / MEMORY_RATE + 3 * 2e-6)


def test_a_layer_of_qwen3_8b_moves_little_and_never_waits():
    work = layer_work(ONE_DOCUMENT)
    assert work.bytes <= 25e9 and work.launches <= 500
    assert work.waits == work.uploads == 0


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["cudnn", "flash3"])
@pytest.mark.parametrize(("documents", "target"), [(ONE_DOCUMENT, 1.15), (PACKED, 1.0)], ids=["one", "packed"])
def test_a_layer_is_faster_than_one_that_recomputes_attention(kernel, documents, target):
    assert against_recomputing_peer(documents, kernel) >= target
