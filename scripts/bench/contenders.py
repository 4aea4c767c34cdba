"""One training step of the same model on the same batch, by sp_train and by each of its peers."""

import importlib
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import cache, partial

import torch
import torch.distributed as dist
from torch import nn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import sp_train
from sp_train.memory.tiles import tile_tokens

from .workloads import IGNORED, build

OURS, STOCK, DEEPSPEED, TILED, RINGMASTER = "sp_train", "stock sdpa", "DeepSpeed", "DeepSpeed, tiled", "ringmaster"
UNKEPT, UNSHARED = "sp_train, keep_attention off", "sp_train, share_prefixes off"
ULYSSES = "deepspeed.runtime.sequence_parallel.ulysses_sp"
MODULES = {DEEPSPEED: ULYSSES, TILED: ULYSSES, RINGMASTER: "ringmaster"}


@dataclass
class Contender:
    model: nn.Module
    forward: Callable[[], torch.Tensor]  # gives a loss whose mean over the ranks is the batch's

    def step(self):
        loss = self.forward()
        loss.backward()
        return loss.detach()

    def reset(self):
        self.model.zero_grad()


@cache
def absence(name):
    """Why a peer cannot run here, or None."""
    try:
        with redirect_stdout(sys.stderr):  # DeepSpeed's log stays out of the Markdown
            importlib.import_module(MODULES.get(name, "torch"))
    except Exception as error:  # DeepSpeed looks for compilers as it is imported, and fails in many ways
        return f"{type(error).__name__}: {error}"
    return None


def peers(ranks):
    """On one rank both libraries step aside, and leave the stock model."""
    return [DEEPSPEED, TILED, RINGMASTER] if ranks > 1 else [STOCK, TILED]


def ours(setup, config, batch, size=None, **settings):
    sp_train.enable(size=size or setup.ranks, **settings)
    model = sp_train.parallelize(build(config, setup.attention, setup.device, setup.dtype))
    batch = {key: value if key.startswith("pixel") else value.to(setup.device) for key, value in batch.items()}
    return Contender(model, lambda: model(**batch).loss)


def peer(name, setup, config, batch):
    """Fed as its own data loader would feed it: an equal slice of every padded row, with the labels shifted first."""
    model = build(config, _attention(name, setup, config, len(batch["input_ids"])), setup.device, setup.dtype)
    targets = nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=IGNORED)
    count = int((targets != IGNORED).sum()) / setup.ranks
    positions = torch.arange(targets.shape[1]).expand_as(targets)
    ids, positions, targets = (
        whole.chunk(setup.ranks, 1)[dist.get_rank()].contiguous().to(setup.device)
        for whole in (batch["input_ids"], positions, targets)
    )
    inputs = {"input_ids": ids, "position_ids": positions, "use_cache": False}
    if name == TILED:
        return Contender(model, _tiled(model, inputs, targets, count))
    return Contender(
        model, lambda: model(**inputs, labels=targets, shift_labels=targets, num_items_in_batch=count).loss
    )


def _attention(name, setup, config, rows):
    if setup.ranks == 1:
        return "sdpa"
    if name == RINGMASTER:
        import ringmaster

        mesh = dist.init_device_mesh(setup.device.type, (setup.ranks,), mesh_dim_names=("cp",))
        options = {"device_mesh": mesh, "device_type": setup.device.type, "inner_attn": "sdpa"}
        # Inside a GPU node it chooses Ulysses by itself. On a CPU it would choose its ring, which needs CUDA.
        settings = ringmaster.RingmasterConfig(size=setup.ranks, backend=ringmaster.Backend.ULYSSES)
        return ringmaster.setup(settings, num_kv_heads=config.num_key_value_heads, **options).attn_implementation

    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # a compiled all-reduce, which Ulysses never calls
    deepspeed.init_distributed(dist.get_backend())
    # What register_with_transformers builds. That would also replace "sdpa" for every other model of this process.
    ulysses = importlib.import_module(ULYSSES).UlyssesSPAttentionHF(
        attn=sdpa_attention_forward,
        batch_size=rows,
        attn_head_count=config.num_attention_heads,
        attn_head_size=config.head_dim,
        kv_head_count=config.num_key_value_heads,
        num_hidden_layers=config.num_hidden_layers,
        process_group=dist.group.WORLD,
        seq_length_is_variable=True,
    )
    AttentionInterface.register("deepspeed_ulysses", ulysses)
    return "deepspeed_ulysses"


def _tiled(model, inputs, targets, count):
    """DeepSpeed's tiled MLP and loss, with tiles as large as sp_train's."""
    module, config = importlib.import_module(ULYSSES), model.config

    def tiles(tokens, width):
        return -(-tokens // tile_tokens(width, targets.device.type))

    def tiled_mlp(mlp, x):
        shards = tiles(targets.numel(), 6 * config.intermediate_size)
        return module.TiledMLP.apply(type(mlp).forward, mlp, x, shards, list(mlp.parameters()))

    def tile_loss(head, hidden, labels):
        return nn.functional.cross_entropy(head(hidden).float(), labels, reduction="sum") / count

    def forward():
        hidden, head = model.model(**inputs).last_hidden_state, model.lm_head
        shards = tiles(targets.numel(), config.vocab_size)
        return module.TiledFusedLogitsLoss.apply(tile_loss, head, hidden, targets, None, shards, [head.weight], "sum")

    for layer in model.model.layers:
        layer.mlp.forward = partial(tiled_mlp, layer.mlp)
    return forward
