"""Shards an attention module that has an indexer. Queries stay where they are, and the keys are gathered.

Latent attention sends its latents. They are never expanded: the expansion is linear, so it moves onto the queries and
the outputs.
"""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from sp_train.batch.partition import with_dummy_token, without_dummy_token
from sp_train.comm.collectives import all_gather
from sp_train.compat.patching import surrounded
from sp_train.errors import UnsupportedModelError
from sp_train.kernels import Scores
from sp_train.kernels.indexed import indexed_attention
from sp_train.memory.tiles import tile_tokens
from sp_train.models.context import CachedMask, ForwardContext
from sp_train.models.hooks.latent import EXPAND, Expand, expands_affinely, read_expansion
from sp_train.models.hooks.rebinding import names_used, rebound, replace_forward
from sp_train.models.indexed.indexer import PREPARE, choose_keys
from sp_train.profiling import stage

BUILD_MASK = "build_attention_mask_from_topk"


def shard_indexed_attention(module: nn.Module) -> None:
    replace_forward(module, _attend)
    for indexer in module.modules():
        if PREPARE & names_used(indexer):
            replace_forward(indexer, choose_keys)
            # Ranks differ in their numbers of tiles, so ZeRO-3 has to gather the indexer's weights all at once.
            vars(indexer)["_sp_train_replicated"] = True


class _Latent:
    """Stands in for a module's `expand_kv`."""

    states: Tensor  # [1, 1, tokens, latent + 1]. The last feature is 1, for the bias.
    to_keys: Tensor  # [latent + 1, heads, dim]
    to_values: Tensor

    def __call__(self, expand: Expand, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        self.states = nn.functional.pad(torch.cat([first, second], -1), (0, 1), value=1)
        matrix, key_dim = read_expansion(expand, first, second)
        self.to_keys, self.to_values = matrix.tensor_split([key_dim], -1)
        return self.states, self.states


def _attend(module: nn.Module, context: ForwardContext, *args: Any, **kwargs: Any) -> Any:
    latent = _Latent() if expands_affinely(module) else None

    def build_mask(config: object, topk_indices: Tensor, *_: Any, **__: Any) -> _ChosenKeys:
        return _ChosenKeys(context, topk_indices, latent)

    with surrounded(module, EXPAND, latent) if latent else nullcontext():
        return rebound(module, {BUILD_MASK: build_mask})(*args, **kwargs)


class _ChosenKeys(CachedMask):
    def __init__(self, context: ForwardContext, indices: Tensor, latent: _Latent | None) -> None:
        super().__init__(context, None)
        self._indices, self._latent = indices, latent

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scores: Scores, sinks: Tensor | None) -> Tensor:
        partition, latent = self.context.partition, self._latent
        if self._indices.ndim != 3 or key.shape[2] != len(partition.rows) or (latent and key is not latent.states):
            raise UnsupportedModelError(
                "The model's indexed attention has other keys than its layer's tokens, so it cannot be sharded. Load "
                "the model with another attention name."
            )
        q, k, v = (without_dummy_token(x.transpose(1, 2), len(partition.own)) for x in (query, key, value))
        with stage("exchange"):
            rows = all_gather(k if latent else torch.cat([k, v], -1), partition.placement.counts, partition.group)
        positions = self._indices[0, : len(q)]
        indices = partition.in_order.on(q.device).int()[positions].masked_fill_(positions < 0, -1)
        if scores.dropout:
            scores = replace(scores, seed=int(torch.randint(2**62, (), device="cpu")))
        options = indices, scores, sinks, tile_tokens(1, q.device.type)

        with stage("kernel"):
            if latent is None:
                keys, values = rows.split([k.shape[2], v.shape[2]], -1)
                return with_dummy_token(indexed_attention(q, keys, values, *options))[None]
            out = indexed_attention(torch.einsum("qhd,lhd->qhl", q, latent.to_keys), rows, None, *options)
            return with_dummy_token(torch.einsum("qhl,lhd->qhd", out, latent.to_values))[None]
