"""Tiny configurations of the text families, with every length threshold below the tests' lengths."""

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

HYBRIDS = {
    "qwen3_next": DELTA_NET | QWEN_EXPERTS,
    "qwen3_5_text": DELTA_NET | THREE_AXES,
    "qwen3_5_moe_text": DELTA_NET | THREE_AXES | QWEN_EXPERTS,
}


def family_config(model_type, **overrides):
    return text_config(model_type, **HYBRIDS[model_type] | overrides)


def with_long_memory(model):
    """As initialised, most heads of a delta net forget within a token, which would hide a state that is lost."""
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data.fill_(-2.5)
    return model
