"""One layer of Qwen3-8B on a rank of 8, counted on `meta` tensors. Run it as `python -m scripts.bench.counts`.

Times are modelled for an H100, without communication. Nothing here is measured.
"""

import json
from dataclasses import replace
from functools import cache
from pathlib import Path

from transformers import AutoConfig

from sp_train.planning.job import Job, ZeroOptions
from sp_train.planning.rehearsal.play import count
from sp_train.planning.search import as_configured
from sp_train.planning.shape import shape_of
from sp_train.settings import Settings

QWEN = json.loads((Path(__file__).parents[2] / "recipes/models/qwen3-8b.json").read_text())
ONE_DOCUMENT = (124_900,)
PACKED = (*[3001] * 10, 20_011, *[1500] * 20, 50_001)


@cache
def layer_work(documents, kernel="cudnn", compiles=True, **settings):
    """The difference between a model of two layers and a model of one."""

    def step(layers):
        config = AutoConfig.for_model(**QWEN | {"num_hidden_layers": layers, "vocab_size": 2048})
        job = Job(shape_of(config), devices=8, gpu_kernel=kernel, compiles=compiles)
        option = as_configured(job, Settings(**settings), "auto", ZeroOptions(), sum(documents), 80 * 2**30, False)
        return count(job, option, sum(documents), documents).work

    return step(2) - step(1)


def against_recomputing_peer(documents, kernel):
    """How many times as fast as Ulysses with fused per-token kernels, whose checkpoints run attention again.

    The peer is our own layer without `keep_attention`. It is spared the bytes that this adds to ours.
    """
    ours, peer = layer_work(documents, kernel, True), layer_work(documents, kernel, keep_attention=False, head_degree=8)
    return replace(peer, bytes=min(peer.bytes, ours.bytes)).seconds / ours.seconds


if __name__ == "__main__":
    cases = {"124,900 tokens": ONE_DOCUMENT, "packed": PACKED, "131,072 tokens": (2**17,), "998,500, tiled": (998_500,)}
    for name, documents in cases.items():
        tiled = "tiled" in name
        for kernel, compiles in (("cudnn", False), ("cudnn", True), ("flash3", True)):
            work = layer_work(documents, kernel, compiles, **{"tiled_layers": True} if tiled else {})
            line = f"{name:15} {kernel:6} {'compiled' if compiles else 'eager':8} {work.launches:6,.0f} launches "
            line += f"{work.bytes / 1e9:6.1f} GB {work.waits:.0f} waits {work.seconds * 1e3:6,.0f} ms modelled, "
            line += f"attention {work.attention_seconds / work.ideal_attention_seconds:.2f}x the ideal"
            if compiles and not tiled:
                line += f", {against_recomputing_peer(documents, kernel):.2f}x the peer"
            print(line, flush=True)
