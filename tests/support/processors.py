"""Tiny real processors and models of each family, built offline.

The classes are transformers' own. The tokenizer is byte-level, and each chat template is written here in its family's
format, with no generation markers. An image costs a handful of tokens.
"""

import re
from importlib.resources import files
from unittest import mock

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers.video_utils import load_video

from tests.media.families import CONFIGS, DELTA_NET, INDEXER, unhide_images

TEXT_FAMILIES = ("llama", "qwen2")
VISION_FAMILIES = ("smolvlm", "qwen2_5_vl", "qwen3_vl", "gemma3", "internvl", "llava")
VIDEO_FAMILIES = ("smolvlm", "qwen2_5_vl", "qwen3_vl", "internvl")
HEARING_FAMILIES = ("gemma4", "gemma4_unified", "qwen2_5_omni", "qwen3_omni_moe")
FAMILIES = TEXT_FAMILIES + VISION_FAMILIES
PUBLISHED_TEMPLATES = {name: name for name in ("qwen2_5_vl", "qwen3_vl", "gemma4", "muse_glimmer", "muse_spark")}
PUBLISHED_TEMPLATES |= {"qwen2_vl": "qwen2_5_vl", "qwen3_vl_moe": "qwen3_vl", "cosmos3_omni": "qwen3_vl"}
PUBLISHED_TEMPLATES |= {"qwen3_5": "qwen3_5_nothink", "qwen3_5_moe": "qwen3_5_nothink", "gemma4_unified": "gemma4"}
PUBLISHED_TEMPLATES |= {"glm5_next": "glm5_3_flash", "smolvlm": "smolvlm_v2"}
MARK = re.compile(r"<[|/]?\w[\w|/-]*>")  # a special token, as templates and processors spell them


def _content(image="", video="", audio="", text="part.text"):
    return (
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        "{% if part.type == 'image' %}{{ '" + image + "' }}{% elif part.type == 'video' %}{{ '" + video + "' }}"
        "{% elif part.type == 'audio' %}{{ '"
        + audio
        + "' }}{% else %}{{ "
        + text
        + " }}{% endif %}{% endfor %}{% endif %}"
    )


def _chatml(content):
    return (
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}" + content + "{{ '<|im_end|>\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    )


LLAMA = (
    "{{ bos_token }}{% for m in messages %}"
    "{{ '<|start_header_id|>' + m.role + '<|end_header_id|>\\n\\n' + m.content | trim + '<|eot_id|>' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\\n\\n' }}{% endif %}"
)
SMOLVLM = (
    "<|im_start|>{% for m in messages %}{{ m.role | capitalize }}{{ ':' if m.content[0].type == 'image' else ': ' }}"
    + _content("<image>", "<video>")
    + "{{ '<end_of_utterance>\\n' }}{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
GEMMA = (  # folds the system turn into the first user turn, trims text, and insists that roles alternate
    "{{ bos_token }}{% set system = messages[0].role == 'system' %}"
    "{% for m in (messages[1:] if system else messages) %}"
    "{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('roles must alternate') }}{% endif %}"
    "{{ '<start_of_turn>' + ('model' if m.role == 'assistant' else 'user') + '\\n' }}"
    "{% if system and loop.first %}{{ messages[0].content[0].text + '\\n\\n' }}{% endif %}"
    + _content("<start_of_image>", text="part.text | trim")
    + "{{ '<end_of_turn>\\n' }}{% endfor %}{% if add_generation_prompt %}{{ '<start_of_turn>model\\n' }}{% endif %}"
)
LLAVA = (  # puts a turn's images first, and ends no turn with a token
    "{% for m in messages %}{% if m.role != 'system' %}{{ m.role | upper + ': ' }}{% endif %}"
    "{% for part in m.content if part.type == 'image' %}{{ '<image>\\n' }}{% endfor %}"
    "{% for part in m.content if part.type == 'text' %}{{ part.text + ' ' }}{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)
QWEN_VL = _chatml(
    _content("<|vision_start|><|image_pad|><|vision_end|>", "<|vision_start|><|video_pad|><|vision_end|>")
)
OMNI = _chatml(
    _content(
        "<|vision_bos|><|IMAGE|><|vision_eos|>",
        "<|vision_bos|><|VIDEO|><|vision_eos|>",
        "<|audio_bos|><|AUDIO|><|audio_eos|>",
    )
)
INTERNVL = _chatml(_content("<IMG_CONTEXT>\\n", "<video>\\n"))


def byte_tokenizer(special=(), *, eos, bos=None, template=None, **named):
    """One token a byte, and a few merges that cross the edges of a turn's text as real ones do."""
    merges = [("Ġ", "A"), ("Ġ", "a"), ("Ġ", "T"), ("t", "h"), ("th", "e"), ("Ġ", "the"), ("Ċ", "Ċ")]
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + ["".join(pair) for pair in merges]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<pad>", eos, *([bos] if bos else []), *special, *named.values()])
    if bos:
        backend.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, backend.token_to_id(bos))]
        )
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        eos_token=eos,
        bos_token=bos,
        chat_template=template,
        extra_special_tokens=named,
        model_input_names=["input_ids", "attention_mask"],
    )


def tiny_processor(family):
    """The family's processor, or its tokenizer for a text model."""
    square = {"height": 16, "width": 16}
    family = {"qwen3_moe": "qwen2", "qwen3_vl_moe": "qwen3_vl", "qwen4": "qwen3_vl", "qwen3_5": "qwen3_vl"}.get(
        family, family
    )
    if family == "llama":
        headers = ["<|start_header_id|>", "<|end_header_id|>"]
        return byte_tokenizer(headers, eos="<|eot_id|>", bos="<|begin_of_text|>", template=LLAMA)
    if family == "qwen2":
        return byte_tokenizer(["<|im_start|>"], eos="<|im_end|>", template=_chatml("{{ m.content }}"))
    if family == "smolvlm":
        tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
        special = ["<|im_start|>", "<image>", "<fake_token_around_image>", "<global-img>", *tiles]
        tile = {"longest_edge": 16}
        return hf.SmolVLMProcessor(
            hf.SmolVLMImageProcessor(size={"longest_edge": 32}, max_image_size=tile),
            byte_tokenizer(special, eos="<end_of_utterance>"),
            hf.SmolVLMVideoProcessor(size=tile, max_image_size=tile),
            image_seq_len=4,
            chat_template=SMOLVLM,
        )
    if family in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl"):
        special = ["<|im_start|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
        processor, video, pixels = {
            "qwen2_vl": (hf.Qwen2VLProcessor, hf.Qwen2VLVideoProcessor, 32 * 32),
            "qwen2_5_vl": (hf.Qwen2_5_VLProcessor, hf.Qwen2VLVideoProcessor, 32 * 32),
            "qwen3_vl": (hf.Qwen3VLProcessor, hf.Qwen3VLVideoProcessor, 4 * 32 * 32),  # for all frames together
        }[family]
        return processor(
            hf.Qwen2VLImageProcessor(patch_size=4, size={"shortest_edge": 64, "longest_edge": 32 * 32}),
            byte_tokenizer(special, eos="<|im_end|>"),
            video(patch_size=4, size={"shortest_edge": 64, "longest_edge": pixels}),
            chat_template=QWEN_VL,
        )
    if family == "gemma3":
        named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
        tokenizer = byte_tokenizer(["<start_of_turn>", "<end_of_turn>"], eos="<eos>", bos="<bos>", **named)
        return hf.Gemma3Processor(hf.Gemma3ImageProcessor(size=square), tokenizer, GEMMA, image_seq_length=4)
    if "gemma4" in family:
        return _gemma4_processor("Gemma4Unified" if "unified" in family else "Gemma4")
    if "omni" in family:
        return _omni_processor(hf.Qwen2_5OmniProcessor if "qwen2" in family else hf.Qwen3OmniMoeProcessor)
    if family == "muse_glimmer":
        marks = [
            "patch",
            "image_start",
            "image_end",
            "video",
            "vid_frame_separator",
            "vid_start",
            "vid_end",
            "im_start",
        ]
        return hf.MuseGlimmerProcessor(
            hf.MuseGlimmerImageProcessor(patch_size=4, max_image_tokens=16),
            hf.MuseGlimmerVideoProcessor(patch_size=4, max_video_frame_tokens=6),
            byte_tokenizer([f"<|{mark}|>" for mark in marks], eos="<|im_end|>"),
            chat_template=_chatml(_content("<|patch|>", "<|video|>")),
        )
    if family == "internvl":
        named = {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<IMG_CONTEXT>"}
        return hf.InternVLProcessor(
            hf.GotOcr2ImageProcessor(size=square, max_patches=4),
            byte_tokenizer(["<|im_start|>"], eos="<|im_end|>", video_token="<video>", **named),
            hf.InternVLVideoProcessor(size=square),
            image_seq_length=4,
            chat_template=INTERNVL,
        )
    assert family == "llava", family
    return hf.LlavaProcessor(
        hf.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=square),
        byte_tokenizer(eos="</s>", bos="<s>", image_token="<image>"),
        patch_size=4,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=LLAVA,
    )


def published_template(family):
    """TRL ships copies of some. None for the other families."""
    name = PUBLISHED_TEMPLATES.get(family)
    return name and (files("trl") / f"chat_templates/{name}.jinja").read_text()


def with_published_template(family, processor):
    if template := published_template(family):
        processor.chat_template = template
        processor.tokenizer.add_tokens(sorted(set(MARK.findall(template))), special_tokens=True)
    return processor


def decoding_with_pyav():
    """By default transformers decodes with torchcodec, which needs a system's FFmpeg. This is its other decoder."""

    def fetch_videos(self, paths, sample_indices_fn):
        loaded = (load_video(path, backend="pyav", sample_indices_fn=sample_indices_fn) for path in paths)
        return zip(*loaded, strict=True)

    return mock.patch.object(hf.BaseVideoProcessor, "fetch_videos", fetch_videos)


def _gemma4_processor(name):
    named = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    named |= {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
    patches = {"patch_size": 2, "pooling_kernel_size": 2}
    return getattr(hf, f"{name}Processor")(
        getattr(hf, f"{name}AudioFeatureExtractor")(**{"feature_size": 8} if name == "Gemma4" else {}),
        getattr(hf, f"{name}ImageProcessor")(max_soft_tokens=140, **patches),
        byte_tokenizer(["<|im_start|>", "<|video|>"], eos="<|im_end|>", **named),
        getattr(hf, f"{name}VideoProcessor")(**patches),
        chat_template=_chatml(_content("<|image|>", "<|video|>", "<|audio|>")),
    )


def _omni_processor(kind):
    named = {f"{name}_token": f"<|{name.upper()}|>" for name in ("image", "video", "audio")}
    named |= {f"{name}_{edge}_token": f"<|{name}_{edge}|>" for name in ("vision", "audio") for edge in ("bos", "eos")}
    size = {"shortest_edge": 64, "longest_edge": 32 * 32}
    return kind(
        hf.Qwen2VLImageProcessor(patch_size=4, size=size),
        hf.Qwen2VLVideoProcessor(patch_size=4, size=size),
        hf.WhisperFeatureExtractor(feature_size=8),
        byte_tokenizer(["<|im_start|>"], eos="<|im_end|>", **named),
        chat_template=OMNI,
    )


def _config_as_for_parity(family, processor, text):
    """The towers of the parity tests, with the processor's tokens and sizes."""
    token = processor.tokenizer.convert_tokens_to_ids
    fields = dict(CONFIGS[f"{family}_thinker" if "omni" in family else family])
    fields |= {f"{kind}_token_id": token(getattr(processor, f"{kind}_token")) for kind in ("image", "video")}
    own = {key: value for key, value in text.items() if key.endswith("_id") or key == "vocab_size"}
    fields["text_config"] = fields["text_config"] | own
    if family in HEARING_FAMILIES:
        fields["audio_token_id"] = token(processor.audio_token)
    if family == "gemma4":
        fields["text_config"]["vocab_size_per_layer_input"] = text["vocab_size"]
    elif family == "gemma4_unified":
        fields["audio_config"] = {"audio_embed_dim": 640}
    else:
        fields["vision_config"] = fields["vision_config"] | {"patch_size": 4}
    if "omni" not in family:
        return hf.AutoConfig.for_model(family, **fields)
    fields |= {f"{name}_start_token_id": token(f"<|{name}_bos|>") for name in ("vision", "audio")}
    fields["position_id_per_seconds"] = int(processor.position_id_per_seconds)
    if "qwen2" in family:
        fields["vision_config"]["window_size"], fields["audio_config"] = 16, fields["audio_config"] | {"n_window": 100}
    return hf.AutoConfig.for_model(f"{family}_thinker", **fields)


def tiny_config(family, processor):
    tokenizer = getattr(processor, "tokenizer", processor)
    token = tokenizer.convert_tokens_to_ids
    text = {
        "vocab_size": len(tokenizer),
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        **{f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("pad", "bos", "eos")},
    }
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    tower |= {"image_size": 16, "patch_size": 4}
    if family in ("qwen3_moe", "qwen3_vl_moe"):
        text |= {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    if family in (*TEXT_FAMILIES, "qwen3_moe"):
        return hf.AutoConfig.for_model(family, **text)
    if family in (*HEARING_FAMILIES, "muse_glimmer"):
        return _config_as_for_parity(family, processor, text)
    if family == "smolvlm":
        return hf.SmolVLMConfig(
            text_config=text | {"model_type": "llama"},
            vision_config=tower,
            scale_factor=2,
            image_token_id=token("<image>"),
            pad_token_id=tokenizer.pad_token_id,
        )
    if family in ("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen4", "qwen3_5"):
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [4, 2, 2]}
        tower = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 4}
        tower["out_hidden_size"] = text["hidden_size"]
        if family in ("qwen4", "qwen3_5"):
            text |= (INDEXER | {"indexer_head_dim": 16} if family == "qwen4" else DELTA_NET) | {"head_dim": 16}
            tower["num_position_embeddings"] = 16
        elif family.startswith("qwen3_vl"):
            text["head_dim"] = 16
            tower |= {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
        else:
            tower |= {"fullatt_block_indexes": [1], "window_size": 16}
        return hf.AutoConfig.for_model(
            family,
            text_config=text,
            vision_config=tower,
            image_token_id=token("<|image_pad|>"),
            video_token_id=token("<|video_pad|>"),
            vision_start_token_id=token("<|vision_start|>"),
            vision_end_token_id=token("<|vision_end|>"),
        )
    if family == "gemma3":
        text |= {"head_dim": 16, "sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
        return hf.Gemma3Config(
            text_config=text,
            vision_config=tower | {"vision_use_head": False},
            mm_tokens_per_image=4,
            boi_token_index=tokenizer.boi_token_id,
            eoi_token_index=tokenizer.eoi_token_id,
            image_token_index=tokenizer.image_token_id,
        )
    if family == "internvl":
        return hf.InternVLConfig(
            text_config=text | {"model_type": "qwen2"},
            vision_config=tower | {"image_size": [16, 16], "patch_size": [4, 4]},
            image_token_id=token("<IMG_CONTEXT>"),
            image_seq_length=4,
        )
    return hf.LlavaConfig(
        text_config=text | {"model_type": "llama"},
        vision_config=tower | {"model_type": "clip_vision_model"},
        image_token_index=token("<image>"),
        image_seq_length=16,
    )


def tiny_model(family, processor=None, seed=0):
    """A random model that fits `tiny_processor(family)`."""
    config = tiny_config(family, processor or tiny_processor(family))
    auto = hf.AutoModelForImageTextToText if hasattr(config, "vision_config") else hf.AutoModelForCausalLM
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = auto.from_config(config)
        if family == "gemma3":  # it starts at zero, which would hide the images from the loss
            torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.02)
        if family in HEARING_FAMILIES:
            unhide_images(model)
    return model


def save_tiny_model(family, folder, seed=0):
    """Saves a random model and its processor where `from_pretrained` finds both, and returns the folder as a string."""
    processor = tiny_processor(family)
    processor.save_pretrained(folder)
    tiny_model(family, processor, seed).save_pretrained(folder)
    return str(folder)
