"""A tiny model for every mechanism that mixes tokens, and for each way in which one reads padding."""

import torch

from tests.families.configs import HYBRIDS, INDEXED, family_config, with_long_memory
from tests.support.parity import model_pair

NGRAMS = {
    "ple_layer_ids": [1],
    "ple_embed_dim": 8,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 50,
    "eos_token_id": 7,
}
VARIANTS = {name: (name, {}) for name in HYBRIDS | INDEXED} | {
    "n-grams": ("qwen4_moe_text", NGRAMS),
    "biased convolution": ("lfm2", {"conv_bias": True}),
    "biased Mamba": ("granitemoehybrid", {"mamba_proj_bias": True}),
    "one head": ("nemotron_h", {"mamba_num_heads": 1, "n_groups": 1, "mamba_head_dim": 6}),
}


def config_of(variant):
    model_type, overrides = VARIANTS[variant]
    return family_config(model_type, **overrides)


def with_ngrams(model):
    for name, weight in with_long_memory(model).named_parameters():
        if ".ple." in name and weight.ndim > 1:  # the convolution starts at zero
            torch.nn.init.normal_(weight, std=0.2, generator=torch.Generator().manual_seed(0))
    return model


def hybrid_pair(variant, attention="sp_ring", **settings):
    return model_pair(config_of(variant), attention, with_ngrams, **settings)
