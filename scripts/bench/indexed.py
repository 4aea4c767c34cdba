"""One layer of indexed attention beside the same layer with dense attention, by count. Nothing here is timed."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from sp_train.comm.simulated import SimulatedGroup
from sp_train.models.families.tested import tested_adapter
from sp_train.models.parallelize import shard
from sp_train.planning.rehearsal.device import meta_accelerator
from sp_train.planning.sharding import attention_names
from sp_train.settings import Settings

from .comparing import Figure

RANKS = 8
# transformers' default Qwen4. Qwen3.5's attention module is the same but for the indexer.
ATTENTION = {"hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256}
LAYERS = {"indexed": ("qwen4_text", "indexed_attention"), "dense": ("qwen3_5_text", "full_attention")}


def count_attention(kind, tokens):
    """The work of one rank's attention module, projections included, in a checkpointed step with `compile` on."""
    return count_step(kind, tokens, attends=True) - count_step(kind, tokens, attends=False)


def count_step(kind, tokens, attends):
    model_type, layer_type = LAYERS[kind]
    small = {"num_hidden_layers": 1, "vocab_size": 8, "intermediate_size": 8, "pad_token_id": 0}
    config = AutoConfig.for_model(model_type, layer_types=[layer_type], **ATTENTION, **small)
    with attention_names():
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, attn_implementation="sp_auto", dtype=torch.bfloat16)
        model.train().activation_checkpointing_enable()
        if not attends:
            model.model.layers[0].self_attn = NoAttention()
        with meta_accelerator(compiles=True) as meter:
            shard(model, tested_adapter(config), Settings(tiled_layers=False), SimulatedGroup(1, [0] * RANKS).group)
            ids = torch.ones(1, tokens, dtype=torch.int64).to("meta")
            model(input_ids=ids, labels=ids).loss.backward()
    return meter.work


class NoAttention(torch.nn.Module):
    def forward(self, hidden_states, *_, **__):
        return hidden_states, None


def indexed(setup):
    for key, tokens in (("128k", setup.scale.planned // 8), ("1m", setup.scale.planned)):
        works = {kind: count_attention(kind, tokens) for kind in LAYERS}
        label = f"Indexed attention on {tokens:,} tokens, for one rank of {RANKS}"
        launches = {kind: work.launches for kind, work in works.items()}
        seconds = {kind: work.seconds for kind, work in works.items()}
        yield Figure(
            f"indexed-launches-{key}", label, launches["indexed"], "launches", launches, form="{:.0f} launches"
        )
        ratio = seconds["indexed"] / seconds["dense"]
        yield Figure(
            f"indexed-{key}",
            "The same, modelled for an H100",
            ratio,
            "s",
            seconds,
            form="{:.3g}x dense attention's time",
        )
