"""Tiny mixtures of experts, with their processors, where `finetune` finds them."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support.processors import tiny_config, tiny_processor

EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


def save_tiny_experts(folder, vision=False):
    family = "qwen3_vl" if vision else "qwen2"
    processor = tiny_processor(family)
    fields = tiny_config(family, processor).to_diff_dict()
    text = fields["text_config"] if vision else fields
    for section in (fields, text, fields.get("vision_config", {})):
        section.pop("model_type", None)
    text.pop("layer_types", None)
    text |= EXPERTS
    config = AutoConfig.for_model("qwen3_vl_moe" if vision else "qwen3_moe", **fields)
    torch.manual_seed(0)
    (AutoModelForImageTextToText if vision else AutoModelForCausalLM).from_config(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)
