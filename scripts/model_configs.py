"""A configuration for each model type that is as complete as a published one: every kind of layer, and a tower."""

import copy
import inspect
from pathlib import Path

from transformers import CONFIG_MAPPING, AutoConfig

# Kinds of layer that a configuration class may offer, and leave out by default.
LAYER_KINDS = ("full_attention", "sliding_attention", "linear_attention", "indexed_attention", "conv")
WINDOW = 4096

HALF_ROTARY = {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5, "mrope_section": [8, 12, 12]}}
THREE_AXES = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [24, 20, 20]}
COMPASS = {
    "layer_types": ["sliding_attention", "full_attention"] * 20,
    "rope_parameters": {"sliding_attention": THREE_AXES, "full_attention": THREE_AXES},
    "logit_scale": 0.25,
}
INDEXER = {
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
OMNI = {"vision_start_token_id": 151652, "vision_end_token_id": 151653}
EXPERTS = {"num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 64}
SHARED_KEYS = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
}
GEMMA4 = SHARED_KEYS | EXPERTS | {"enable_moe_block": True}
IMAGES_SEE_BOTH_WAYS = {"use_bidirectional_attention": "vision"}
PARAKEET = {"num_mel_bins": 128, "projection_hidden_size": 4096, "projection_bias": False}
PERCEPTION = {"model_type": "timm_wrapper", "architecture": "vit_pe_core_large_patch14_336", "num_classes": 0}
PERCEPTION["model_args"] = {"embed_dim": 64, "depth": 2, "img_size": 56, "global_pool": "", "ref_feat_shape": (4, 4)}
NGRAMS = {"ple_layer_ids": [1], "eos_token_id": 2}
# Settings that these types' models need, or that switch on a layer, and that their default configurations lack.
GAPS = {
    "bamba": {"attn_layer_indices": [1]},
    "chameleon": {"vocabulary_map": {"<image>": 101}},
    "cohere_compass": {"text_config": COMPASS},
    "cohere_compass_text": COMPASS,
    "dbrx": {"d_model": 256, "attn_config": {"rope_theta": 1e4, "clip_qkv": 8}, "ffn_config": {"hidden_size": 256}},
    "deepseek_ocr2": {
        "text_config": {"mlp_layer_types": ["dense"] + ["sparse"] * 31, "num_experts_per_tok": 6},
        "vision_config": {"encoder_config": {"hidden_size": 896, "num_attention_heads": 14, "num_key_value_heads": 2}},
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "diffusion_gemma": {"text_config": EXPERTS},
    "dory": {"num_hidden_layers": 4, "n_input_layers": 1, "n_output_layers": 1},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "emu3": {"vocabulary_map": {"<image>": 101, "<|extra_200|>": 102}},
    "gemma4": {"text_config": GEMMA4 | IMAGES_SEE_BOTH_WAYS},
    "gemma4_text": GEMMA4,
    "gemma4_unified": {"text_config": SHARED_KEYS},
    "gemma4_unified_text": SHARED_KEYS,
    "glm46v": {"text_config": HALF_ROTARY},
    "glm4v": {"text_config": HALF_ROTARY},
    "glm4v_moe": {"text_config": HALF_ROTARY | {"head_dim": 128}},
    "glmga": {"text_config": HALF_ROTARY},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "2/4", "spatial_target_layers": [1] * 4},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "hunyuan_vl": {"text_config": {"head_dim": 128, "rope_parameters": THREE_AXES | {"mrope_section": [16] * 4}}},
    "idefics3": {"vision_config": {"image_size": 364, "patch_size": 14}},
    "lfm2_moe": {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2},
    "llama4": {"vision_config": {"hidden_size": 1408, "vision_output_dim": 4096}},
    "ministral": {"head_dim": 128},
    "molmo2": {"adapter_config": {"text_hidden_size": 4096}},
    "nemotron": {"num_key_value_heads": 8},
    "nemotron_h": {"moe_latent_size": 1024},
    "nemotron_h_omni": {"audio_config": PARAKEET, "audio_token_id": 103},
    "ovis2": {"hidden_size": 4096},
    "perception_lm": {"vision_config": PERCEPTION},
    "qwen2_5_omni_thinker": OMNI,
    "qwen2_vl": {"vision_config": {"hidden_size": 8192}},
    "qwen3_omni_moe_thinker": OMNI,
    "qwen4_exp": {"text_config": INDEXER | NGRAMS},
    "qwen4_exp_text": INDEXER | NGRAMS,
    "qwen4_moe": {"text_config": NGRAMS},
    "qwen4_moe_text": NGRAMS,
    "reformer": {"is_decoder": True},
    "smolvlm": {"vision_config": {"image_size": 512, "patch_size": 16}},
    "step3p7": {"text_config": {"sliding_window": WINDOW}},
    "xmod": {"default_language": "en_XX"},
}


def default_config(model_type):
    settings = copy.deepcopy(GAPS.get(model_type, {}))
    config = AutoConfig.for_model(model_type, **copy.deepcopy(settings))
    if getattr(config, "vision_config", False) is None and "vision_config" in CONFIG_MAPPING[model_type].sub_configs:
        settings["vision_config"] = {}
    if getattr(config, "audio_config", False) is None and "audio_config" in CONFIG_MAPPING[model_type].sub_configs:
        settings["audio_config"] = {}
    text = config.get_text_config()
    if every_kind := _with_every_kind_of_layer(text):
        section = settings if text is config else settings.setdefault(_name_of(text, config), {})
        section |= every_kind if text is config else _own_settings(text) | every_kind
    # Anew, since a configuration derives other settings from these.
    config = AutoConfig.for_model(model_type, **settings)

    if getattr(config, "image_token_id", False) is None:
        config.image_token_id = 101
    if getattr(config, "video_token_id", False) is None:
        config.video_token_id = 102
    if hasattr(getattr(config, "vision_config", None), "out_hidden_size"):
        config.vision_config.out_hidden_size = config.get_text_config().hidden_size
    if hasattr(getattr(config, "audio_config", None), "output_dim"):
        config.audio_config.output_dim = config.get_text_config().hidden_size
    return config


def _name_of(part, config):
    return next(name for name in config.sub_configs if getattr(config, name) is part)


def _own_settings(config):
    """What the model around it has changed."""
    usual = type(config)().to_dict()
    return {key: value for key, value in config.to_dict().items() if key == "model_type" or value != usual.get(key)}


def _with_every_kind_of_layer(config):
    """The settings that add each kind that the language model's code names."""
    kinds = list(vars(config).get("layer_types") or ())
    own = Path(inspect.getfile(type(config)))
    source = "".join(path.read_text() for path in (own, *own.parent.glob("modeling_*.py")))
    missing = [kind for kind in LAYER_KINDS if kinds and kind not in kinds and f'"{kind}"' in source]
    if any(kind.startswith("hybrid") for kind in kinds) or "dots3" in config.model_type:  # it names a layer's parts
        missing = []
    settings = {}
    if "sliding_attention" in missing and not hasattr(config, "sliding_window"):  # only its tower has such layers
        missing.remove("sliding_attention")
    if (
        hasattr(config, "sliding_window")
        and not config.sliding_window
        and ("sliding_attention" in missing or not kinds)
    ):
        settings["sliding_window"] = WINDOW
        settings |= {"use_sliding_window": True} if hasattr(config, "use_sliding_window") else {}
    if missing:
        settings["layer_types"] = [kinds[0], *missing, *kinds[1 : -len(missing)]]
    return settings
