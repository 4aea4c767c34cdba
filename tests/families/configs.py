"""Tiny configurations of the text families, with every length threshold below the tests' lengths."""

import pytest
import torch

from tests.support.parity import text_config

ROUTER = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.5}
QWEN_EXPERTS = ROUTER | {"num_experts": 5, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 6,
}
THREE_AXES = {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.75, "mrope_section": [1, 1, 1]}}

MAMBA = {"mamba_n_heads": 6, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 8}
LATENT = {"num_key_value_heads": 6, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 6}

HYBRIDS = {
    "qwen3_next": DELTA_NET | QWEN_EXPERTS,
    "qwen3_5_text": DELTA_NET | THREE_AXES,
    "qwen3_5_moe_text": DELTA_NET | THREE_AXES | QWEN_EXPERTS,
    "nemotron_h": {
        "num_hidden_layers": 4,
        "layers_block_type": ["linear_attention", "mlp", "full_attention", "moe"],
        "mamba_num_heads": 6,
        "mamba_head_dim": 4,
        "ssm_state_size": 4,
        "n_groups": 2,
        "chunk_size": 8,
        "n_routed_experts": 4,
        "moe_intermediate_size": 8,
        "moe_shared_expert_intermediate_size": 8,
    },
    "granitemoehybrid": MAMBA
    | ROUTER
    | {
        "layer_types": ["linear_attention", "full_attention"],
        "num_local_experts": 3,
        "shared_intermediate_size": 8,
        "attention_multiplier": 0.3,
        "logits_scaling": 2.0,
    },
    "falcon_h1": MAMBA | {"mamba_d_ssm": 48, "mamba_n_groups": 3, "mamba_rms_norm": True, "lm_head_multiplier": 0.5},
    "kimi_linear": LATENT
    | {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_heads": 4,
        "linear_head_dim": 4,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 8,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
}
WINDOWS = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
SEVEN_EXPERTS = ROUTER | {"num_local_experts": 7}
EXPERTS = {
    "gpt_oss": WINDOWS | SEVEN_EXPERTS,
    "mixtral": SEVEN_EXPERTS | {"sliding_window": 9},
    "qwen2_moe": QWEN_EXPERTS,
    "qwen3_moe": QWEN_EXPERTS | {"norm_topk_prob": True},
    "deepseek_v3": LATENT
    | {
        "head_dim": 4,
        "q_lora_rank": 12,
        "first_k_dense_replace": 1,
        "n_routed_experts": 8,
        "n_group": 2,
        "topk_group": 1,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 8,
    },
}
# With 16 heads, an indexer's scores are not all zero, so there are no ties for its top-k to break.
QWEN_INDEXER = {"indexer_n_heads": 16, "indexer_head_dim": 8, "indexer_budget": 8, "hc_count": 2, "hc_lowrank": 4}
QWEN4 = DELTA_NET | THREE_AXES | QWEN_INDEXER | {"layer_types": ["linear_attention", *["indexed_attention"] * 2]}
DSA = EXPERTS["deepseek_v3"] | {"index_n_heads": 16, "index_head_dim": 8, "index_topk": 6}
INDEXED = {
    "qwen4_text": QWEN4,
    "deepseek_v32": DSA,
    "glm_moe_dsa": DSA | {"indexer_types": ["full", "shared"]},
    "qwen4_moe_text": QWEN4 | QWEN_EXPERTS | {"indexer_compress_ratio": 2},
}
DENSE = {
    "gemma2": WINDOWS | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 3},
    "gemma3_text": WINDOWS,
    "olmo2": {},
    "phi3": {"sliding_window": 11, "hidden_size": 48},
}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def family_config(model_type, **overrides):
    return text_config(model_type, **(HYBRIDS | EXPERTS | INDEXED | DENSE)[model_type] | overrides)


def with_long_memory(model):
    """As initialised, most heads forget within a token, which would hide a state that is lost. And biases are zero."""
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data.fill_(-2.5)
        elif name.endswith(("conv1d.bias", "conv.bias", "in_proj.bias")):
            parameter.data.copy_(torch.linspace(-0.5, 0.5, len(parameter)))
        elif name.endswith("mixer.dt_bias"):
            parameter.data.copy_(torch.linspace(-1, 1, len(parameter)))
    return model
