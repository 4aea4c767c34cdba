"""Picks a layout for a batch, and places its tokens so that the ranks have equal work."""

from dataclasses import replace

import torch
from transformers import PreTrainedConfig

from sp_train.batch.partition import Masks, Partition, expected_masks, work_of
from sp_train.batch.prefixes import PrefixTree
from sp_train.batch.unpadded import UnpaddedBatch
from sp_train.comm.groups import Group
from sp_train.layout.cost import ACCELERATOR, CPU, Workload, explain, rank_layouts
from sp_train.layout.placement import place
from sp_train.models.hooks.rebinding import names_used
from sp_train.models.indexed.attention import BUILD_MASK
from sp_train.models.parts import is_checkpointed, strategy_of
from sp_train.models.sharding import Sharding


def place_tokens(
    sharding: Sharding, unpadded: UnpaddedBatch, tree: PrefixTree | None = None, minimize_memory: bool = False
) -> Partition:
    parts, group, settings = sharding.parts, sharding.group, sharding.settings
    config, strategy = parts.decoder.config, strategy_of(parts.model)
    assert strategy is not None
    config = config.per_layer_config[0] if getattr(config, "is_heterogeneous", False) else config
    masks = expected_masks(unpadded, config, tree)
    checkpointed = torch.is_grad_enabled() and is_checkpointed(parts.layers[0])
    workload = workload_of(config, masks, parts.decoder.dtype, sharding.device, group, checkpointed)
    workload = replace(workload, minimize_memory=minimize_memory)
    # An indexer's queries stay where they are, so only a placement with no Ulysses axis balances its work.
    indexed = any(BUILD_MASK in names_used(module) for module in sharding.mixers)
    head_degree = 1 if indexed else settings.head_degree_for(group.size)
    estimates = rank_layouts(workload, strategy, head_degree, settings.head_chunks)
    layout = estimates[0].layout
    sharding.log_once(str(layout), f"sp_{strategy} on {len(unpadded)} tokens uses {explain(estimates)}")
    return Partition(unpadded, layout, place(work_of(masks), layout), group, tree)


def workload_of(
    config: PreTrainedConfig, masks: Masks, dtype: torch.dtype, device: torch.device, group: Group, checkpointed: bool
) -> Workload:
    heads = config.num_attention_heads
    dim, latent = getattr(config, "head_dim", None) or config.hidden_size // heads, 0
    if getattr(config, "kv_lora_rank", None):  # keys and values differ in width, so this is their mean
        dim = (config.qk_nope_head_dim + config.qk_rope_head_dim + config.v_head_dim) // 2
        latent = config.kv_lora_rank + config.qk_rope_head_dim
    return Workload(
        masks=masks,
        heads=heads,
        kv_heads=getattr(config, "num_key_value_heads", None) or heads,
        dim=dim,
        element_size=dtype.itemsize,
        nodes=group.nodes,
        hardware=CPU if device.type == "cpu" else ACCELERATOR,
        checkpointed=checkpointed,
        latent=latent,
    )
