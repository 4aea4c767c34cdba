"""Any multimodal type at a tiny size, with transformers' own processor classes and its family's chat template.

The tokenizer is byte-level, and has every token that the processor's source or the template names. The templates are
the published ones where TRL ships a copy. The others are ChatML, with the marks that the family puts around its media.
"""

import inspect
import re

import transformers as hf
from transformers.image_utils import SizeDict

from scripts.model_configs import default_config
from scripts.model_judge import model_class
from sp_train.verify.images import fitted, processor_class, setting
from sp_train.verify.shrink import small_configs
from sp_train.verify.sounds import fitted_extractor
from sp_train.verify.step import build
from tests.support.processors import MARK, _chatml, _content, byte_tokenizer, published_template

GLM = "<|begin_of_image|><|image|><|end_of_image|>", "<|begin_of_video|><|video|><|end_of_video|>"
MARKS = dict.fromkeys(("glm4v", "glm4v_moe", "glm46v", "glm_ocr", "glmga"), GLM)
MARKS["kimi_k25"] = "<|media_begin|>image<|media_content|><|media_pad|><|media_end|>", "<|kimi_k25_video_placeholder|>"
MARKS["ernie4_5_vl_moe"] = tuple(f"<{x}_start_token><{x}_token><{x}_end_token>" for x in ("image", "video"))
MARKS["hunyuan_vl"] = ("<image_start_token><image_token><image_end_token>",)
MARKS["qianfan_ocr"] = ("<image>",)
LIKE = {
    "fast_vlm": "llava",
    "glm4v_moe": "glm4v",
    "glm_ocr": "glm4v",
    "glmga": "glm46v",
    "cosmos3_omni": "qwen3_vl",
    "qwen3_vl_moe": "qwen3_vl",
}  # whose processors they use
# What a published processor_config.json says, and the classes' defaults do not.
SETTINGS = {
    "fast_vlm": {"vision_feature_select_strategy": "full"},
    "deepseek_vl": {"num_image_tokens": 64},
    "deepseek_vl_hybrid": {"num_image_tokens": 64},
    "granite_docling": {"image_seq_len": 4},
    "janus": {"num_image_tokens": 64},
    "mistral3": {"spatial_merge_size": 2},
    "mistral_large4": {"spatial_merge_size": 2},
    "llava_next_video": {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1},
    "llava_onevision": {"vision_feature_select_strategy": "full", "num_image_tokens": 64},
    "perception_lm": {"pooling_ratio": 1, "patch_size": 14},
}
IMAGE_SETTINGS = {
    "cohere2_vision": {"patch_size": 4},  # the tokens along a tile's side
}
TOKENS = {"molmo2": {"image_patch_id": "<im_patch>"}, "molmo3": {"image_patch_id": "<image_patch_token>"}}
TOKENS["glm5_next"] = {"video_start_token_id": "<|begin_of_video|>", "video_end_token_id": "<|end_of_video|>"}


def stock_config(model_type):
    """The model's class and its shrunken configuration."""
    whole = default_config(model_type)
    kind = model_class(model_type)
    return kind, next(small_configs(kind, whole, 64, for_real_data=False))


def stock_pair(model_type):
    """The same with its processor, whose tokens the configuration then has."""
    kind, config = stock_config(model_type)
    processor = _processor(model_type, config)
    tokenizer, text = processor.tokenizer, config.get_text_config()
    for name in [name for name in config.to_dict() if re.search(r"_token_(id|index)$|_(start|end)_id$", name)]:
        token = re.sub(r"(_token)?_(id|index)$", "_token", name)
        token = getattr(processor, token, None) or getattr(tokenizer, token, None) or "<spare>"
        setattr(config, name, tokenizer.convert_tokens_to_ids(token))
    for name, token in TOKENS.get(model_type, {}).items():
        setattr(config, name, tokenizer.convert_tokens_to_ids(token))
    if hasattr(getattr(config, "audio_config", None), "audio_token_id"):
        config.audio_config.audio_token_id = processor.audio_token_id
        config.vision_config.image_token_id = processor.image_token_id
    for name in [name for name in vars(text) if name.startswith("vocab_size")]:
        setattr(text, name, len(tokenizer))
    text.pad_token_id, text.max_position_embeddings = tokenizer.pad_token_id, 4096
    return kind, config, processor


def stock_model(kind, config, attention):
    return build(kind, config, attention, seed=0)


def _processor(model_type, config):
    like = default_config(LIKE[model_type]) if model_type in LIKE else config
    kind = hf.PROCESSOR_MAPPING[type(like)]
    source = inspect.getsource(inspect.getmodule(kind))
    template = published_template(model_type)
    marks = MARK.findall(source + (template or "") + "".join(MARKS.get(model_type, ())))
    # Tokens that the processor reads from its tokenizer, and has no spelling of its own for.
    read = set(re.findall(r"tokenizer\.(\w+_token)(?:_id)?\b(?! if)", source))
    read -= set(re.findall(r'attr\(tokenizer, "(\w+_token)(?:_id)?"', source)) | {"bos_token", "eos_token", "pad_token"}
    named = {name: f"<{name}>" for name in sorted(read)}
    marks += re.findall(r'"(\[IMG\w*\])"', source)  # as Mistral spells its own
    tokenizer = byte_tokenizer(["<|im_start|>", "<spare>", *dict.fromkeys(marks)], eos="<|im_end|>", **named)

    takes = inspect.signature(kind.__init__).parameters
    seen = [modality for modality in ("image", "video") if f"{modality}_processor" in takes]
    parts = {f"{modality}_processor": fitted(processor_class(like, modality), config) for modality in seen}
    if model_type == "llava_onevision1_5":  # as published, since its tower takes single frames
        parts["image_processor"].temporal_patch_size = parts["video_processor"].temporal_patch_size = 1
    if model_type == "perception_lm":  # timm's configuration does not show the size
        parts["image_processor"].tile_size, parts["video_processor"].size = 56, SizeDict(height=56, width=56)
        parts["image_processor"].vision_input_type = "vanilla"  # it cannot stack images with unequally many tiles
    for name, value in IMAGE_SETTINGS.get(model_type, {}).items():
        setattr(parts["image_processor"], name, value)
    parts |= {name: fitted_extractor(config) for name in ("feature_extractor", "audio_processor") if name in takes}
    settings = {"patch_size": setting(config, "patch_size")} if "patch_size" in takes else {}
    processor = kind(tokenizer=tokenizer, **parts, **settings | SETTINGS.get(model_type, {}))
    start, end = ("<|vision_start|>", "<|vision_end|>") if "<|vision_start|>" in marks else ("", " ")
    plain = [start + (getattr(processor, f"{modality}_token", None) or "") + end for modality in ("image", "video")]
    plain += [processor.audio_token] if hasattr(config, "audio_config") else []
    processor.chat_template = template or _chatml(_content(*MARKS.get(model_type, plain)))
    if model_type == "glm5_next":  # its template ends no last answer, and training would add this
        processor.chat_template += "{{- eos_token }}"
    return processor
