"""The models and batches of the benchmark, at each of its sizes."""

import copy
from dataclasses import dataclass

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

IGNORED = -100
MEDIA_TOKENS = {"image_token_id": 4, "video_token_id": 5, "vision_start_token_id": 6, "vision_end_token_id": 7}
FIRST_WORD = 8


@dataclass(frozen=True)
class Scale:
    tokens: int  # real ones, for each rank
    layers: int
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    dim: int
    vocabulary: int
    large_vocabulary: int
    tower: tuple[int, int, int, int, int]  # layers, hidden, MLP, heads, and a patch's side in pixels
    frame: int  # a video frame's height and width, in patches
    planned: int = 2**20  # tokens


SCALES = {
    "cpu": Scale(4096, 2, 256, 896, 8, 2, 64, 512, 32000, tower=(2, 64, 256, 2, 4), frame=16),
    # Four layers of an 8B Llama, and of Qwen3-VL-8B's tower.
    "accelerator": Scale(16384, 4, 4096, 14336, 32, 8, 128, 32000, 128256, tower=(4, 1152, 4304, 16, 16), frame=32),
    "smoke": Scale(64, 2, 32, 64, 8, 2, 16, 64, 256, tower=(2, 16, 32, 2, 4), frame=4, planned=2048),
}


def dimensions(scale, **overrides):
    return {
        "vocab_size": scale.vocabulary,
        "hidden_size": scale.hidden,
        "intermediate_size": scale.mlp,
        "num_hidden_layers": scale.layers,
        "num_attention_heads": scale.heads,
        "num_key_value_heads": scale.kv_heads,
        "head_dim": scale.dim,
        "max_position_embeddings": 2**24,
        "pad_token_id": 0,
    } | overrides


def llama(scale, **overrides):
    return AutoConfig.for_model("llama", **dimensions(scale, **overrides))


def qwen3_vl(scale):
    layers, hidden, mlp, heads, patch = scale.tower
    side = scale.dim * 5 // 32
    rotary = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [scale.dim // 2 - 2 * side, side, side]}
    tower = {"depth": layers, "hidden_size": hidden, "intermediate_size": mlp, "num_heads": heads}
    tower |= {"out_hidden_size": scale.hidden, "deepstack_visual_indexes": [0], "patch_size": patch}
    text = dimensions(scale, rope_parameters=rotary)
    return AutoConfig.for_model("qwen3_vl", text_config=text, vision_config=tower, **MEDIA_TOKENS)


def build(config, attention, device, dtype):
    """The same weights at every call, with gradient checkpointing."""
    torch.manual_seed(0)
    auto = AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM
    with device:
        model = auto.from_config(copy.deepcopy(config), attn_implementation=attention, dtype=dtype)
    model.activation_checkpointing_enable()
    return model.train()


def text(lengths, vocabulary, labelled=1.0):
    """Rows padded on the right, with labels on the last `labelled` part of each."""
    ids = torch.randint(
        FIRST_WORD, vocabulary, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(0)
    )
    columns, ends = torch.arange(max(lengths)), torch.tensor(lengths)[:, None]
    real = columns < ends
    labels = ids.masked_fill(~real | (columns < ends * (1 - labelled)), IGNORED)
    return {"input_ids": ids * real, "attention_mask": real.long(), "labels": labels}


def video(config, tokens, frame):
    """One sample: a video in about three quarters of the tokens, then labelled text."""
    vision, per_frame = config.vision_config, frame**2 // 4
    frames = tokens * 3 // 4 // (per_frame + 2)
    batch = text([tokens], config.text_config.vocab_size)
    marks = [config.vision_start_token_id, *[config.video_token_id] * per_frame, config.vision_end_token_id] * frames
    batch["input_ids"][0, : len(marks)], batch["labels"][0, : len(marks)] = torch.tensor(marks), IGNORED
    patch = vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
    return batch | {
        "mm_token_type_ids": 2 * (batch["input_ids"] == config.video_token_id),
        "pixel_values_videos": torch.randn(frames * frame**2, patch, generator=torch.Generator().manual_seed(0)),
        "video_grid_thw": torch.tensor([[frames, frame, frame]]),
    }


def long_tailed_positions(tokens):
    """The `position_ids` of packed documents, with log-normal lengths around a median of 1,100 tokens."""
    lengths = (torch.randn(tokens, generator=torch.Generator().manual_seed(0)) * 1.5 + 7).exp().long().clamp(min=1)
    starts = lengths.cumsum(0) - lengths
    positions = torch.arange(tokens)
    return (positions - starts[torch.searchsorted(starts, positions, right=True) - 1])[None]
