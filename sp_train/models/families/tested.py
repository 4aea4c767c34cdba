"""The model types that the test suite shows to be exact."""

from dataclasses import replace
from typing import Any

from transformers import AutoConfig

from sp_train.models.adapters import Adapter
from sp_train.models.families.vision import VISION_FAMILIES

LEAN = Adapter(lean=True, shares_prefixes=True, tiled_layers=True)
UNTILED = Adapter(lean=True, shares_prefixes=True)  # a layer returns more than its hidden states

FAMILIES: dict[str, Adapter] = {
    "deepseek_v3": LEAN,
    "deepseek_v32": LEAN,
    "falcon_h1": UNTILED,
    "gemma2": LEAN,
    "gemma3_text": LEAN,
    "glm_moe_dsa": UNTILED,
    "gpt_oss": LEAN,
    "granitemoehybrid": LEAN,
    "kimi_linear": LEAN,
    "lfm2": LEAN,
    "llama": LEAN,
    "mistral": LEAN,
    "mixtral": LEAN,
    "nemotron_h": LEAN,
    "olmo2": LEAN,
    "phi3": LEAN,
    "qwen2": LEAN,
    "qwen2_moe": LEAN,
    "qwen3": LEAN,
    "qwen3_moe": LEAN,
    "qwen3_5_moe_text": LEAN,
    "qwen3_5_text": LEAN,
    "qwen3_next": LEAN,
    "qwen4_moe_text": LEAN,
    "qwen4_text": LEAN,
    **{name: replace(adapter, shares_prefixes=True, tiled_layers=True) for name, adapter in VISION_FAMILIES.items()},
}


def tested_adapter(config: Any) -> Adapter | None:
    """A type such as LLaVA wraps any language model, and counts as tested only around one that is."""
    adapter = FAMILIES.get(config.model_type)
    if adapter and _passes_more_than_states(config.get_text_config()):
        adapter = replace(adapter, tiled_layers=False)
    if adapter is None or config.sub_configs.get("text_config") is not AutoConfig:
        return adapter
    inner = FAMILIES.get(config.text_config.model_type)
    return replace(inner, positions=adapter.positions, media=adapter.media) if inner and inner.lean else None


def _passes_more_than_states(config: Any) -> bool:
    """Some models hand a layer an embedding of its own for each token, an earlier layer's keys, or the tokens' ids."""
    names = "hidden_size_per_layer_input", "num_kv_shared_layers", "ple_layer_ids"
    return any(getattr(config, name, 0) for name in names)
