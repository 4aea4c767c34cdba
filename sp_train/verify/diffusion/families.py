"""What the check has to be told to run a small copy of a family. Sharding itself needs no such knowledge."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from sp_train.verify.diffusion.inputs import BATCH, HEAD_DIM, WIDTH, WORDS, InputSampler

Draw = Callable[[InputSampler], dict[str, Any]]


@dataclass(frozen=True)
class TransformerFamily:
    layout: str | None = None  # of the latents, where trying each would not find it
    inputs: Draw = lambda s: {}  # the arguments that their names do not explain
    config: dict[str, Any] = field(default_factory=dict)  # the sizes that their names do not explain
    variants: Mapping[str, Draw] = field(default_factory=dict)  # further cases


def family_of(kind: type) -> TransformerFamily:
    return next((FAMILIES[base.__name__] for base in kind.__mro__ if base.__name__ in FAMILIES), TransformerFamily())


def _rotary(s: InputSampler, tokens: int | None = None) -> dict[str, Any]:
    angles = s.noise(tokens or s.tokens, HEAD_DIM // 2).repeat_interleave(2, 1)
    return {"image_rotary_emb": (angles.cos(), angles.sin())}


def _wan_image(s: InputSampler) -> dict[str, Any]:
    """The model takes the last 512 tokens of its context for the text."""
    if not s.config.get("image_dim"):
        return {}
    joined = s.size("pos_embed_seq_len", default=0)  # the first and the last frame
    image = s.noise(2 * BATCH, joined // 2, WIDTH) if joined else s.text("image_dim")
    return {"encoder_hidden_states": s.text(words=512), "encoder_hidden_states_image": image}


def _control(name: str) -> dict[str, Draw]:
    return {"control inputs": lambda s: {name: [s.noise(BATCH, s.tokens, WIDTH) for _ in range(2)]}}


def _ltx2(s: InputSampler) -> dict[str, Any]:
    return {
        "audio_hidden_states": s.noise(BATCH, 11, s.size("audio_in_channels")),
        "audio_encoder_hidden_states": s.text(),
        "audio_encoder_attention_mask": s.mask(),
        "audio_num_frames": 11,
        "audio_timestep": s.steps(BATCH),
        "sigma": s.steps(BATCH),
    }


def _framepack(s: InputSampler) -> dict[str, Any]:
    inputs = {"image_embeds": s.text("image_proj_dim"), "indices_latents": torch.arange(s.frames)}
    for name, frames in ("clean", 2), ("history_2x", 2), ("history_4x", 4):
        inputs |= {f"latents_{name}": s.latents(F=frames), f"indices_latents_{name}": torch.arange(frames)}
    return inputs


def _kandinsky(s: InputSampler) -> dict[str, Any]:
    return {"visual_rope_pos": [torch.arange(count) for count in s.grid], "text_rope_pos": torch.arange(WORDS)}


def _minimax(s: InputSampler, video: str, audio: int) -> dict[str, Any]:
    counts = torch.tensor([WORDS, s.tokens, audio])
    places = torch.arange(int(counts.sum())).split(counts.tolist())
    tags = torch.tensor([1, 0, 2]).repeat_interleave(counts)
    inputs = {"hidden_states": s.latents(4 * s.size("in_channels")), "text_indices": places[0], video: places[1]}
    inputs |= {"token_tags": tags, "timestep_indices": tags % 2, "position_ids": s.places(len(tags))}
    if not audio:
        return inputs | {"pdd_step_index": 0}
    return inputs | {"audio_indices": places[2], "audio_hidden_states": s.text("audio_in_channels", words=audio)}


def _ideogram(s: InputSampler) -> dict[str, Any]:
    return {
        "encoder_hidden_states": s.text("llm_features_dim", words=s.tokens),
        "position_ids": s.places(s.tokens).long().expand(BATCH, -1, -1),
        "segment_ids": torch.ones(BATCH, s.tokens, dtype=torch.int64),
        "indicator": torch.where(torch.arange(s.tokens) < WORDS, 3, 2).expand(BATCH, -1),
    }


def _wan_animate(s: InputSampler) -> dict[str, Any]:
    pose = s.latents(s.size("latent_channels"), F=s.frames - 1)
    return _wan_image(s) | {"pose_hidden_states": pose, "face_pixel_values": s.noise(BATCH, 3, 4 * s.frames - 4, 8, 8)}


def _speech_to_video(s: InputSampler) -> dict[str, Any]:
    def places(*counts: int) -> list[torch.Tensor]:
        return [torch.arange(count) for count in counts]

    return {
        "hidden_states": s.latents(B=1),
        "reference_hidden_states": s.latents(B=1, F=1),
        "memory_hidden_states": [s.latents(B=1, F=1)] * 3,
        "encoder_hidden_states": s.text()[:1],
        "audio_hidden_states": s.text(words=20)[:1],
        "timestep": s.steps(1),
        "pooled_projections": s.noise(1, WIDTH),
        "visual_rope_pos": places(*s.grid),
        "reference_rope_pos": places(1, *s.grid[1:]),
        "memory_rope_pos": [places(1, *s.grid[1:])] * 3,
        "text_rope_pos": torch.arange(WORDS),
        "audio_rope_pos": torch.arange(20),
    }


def _cosmos3(s: InputSampler) -> dict[str, Any]:
    text, video = torch.arange(WORDS + s.tokens).split([WORDS, s.tokens])
    inputs = {"input_ids": text, "text_indexes": text, "position_ids": s.places(WORDS + s.tokens).T, "und_len": WORDS}
    return inputs | {
        "sequence_length": WORDS + s.tokens,
        "vision_tokens": [s.latents(4, B=1, H=2 * s.height, W=2 * s.width)],
        "vision_token_shapes": [s.grid],
        "vision_sequence_indexes": video,
        "vision_mse_loss_indexes": video,
        "vision_timesteps": s.steps(s.tokens),
        "vision_noisy_frame_indexes": [torch.arange(s.frames)],
    }


Family = TransformerFamily
_BY_TOKEN: dict[str, Draw] = {"a time step for each token": lambda s: {"timestep": s.steps(BATCH, s.tokens)}}
_SQUARE: Draw = lambda s: {"hidden_states": s.latents(H=10, W=10)}  # noqa: E731
_ADDED = {"added_cond_kwargs": {"resolution": None, "aspect_ratio": None}}
_UNET = {"in_channels": 4, "norm_num_groups": 2}

FAMILIES = {
    "AceStepTransformer1DModel": Family(
        "BLC",
        lambda s: {"hidden_states": s.latents(64, L=70), "context_latents": s.latents(128, L=70)},
        {"in_channels": 192, "sliding_window": 8, "layer_types": None},
    ),
    "AnyFlowTransformer3DModel": Family(
        "BFCHW", lambda s: {"timestep": s.steps(BATCH, s.frames), "r_timestep": s.steps(BATCH, s.frames)}
    ),
    "BriaFiboTransformer2DModel": Family("BLC", lambda s: {"text_encoder_layers": [s.text() for _ in range(4)]}),
    "BriaFibo2Transformer2DModel": Family(
        "BCHW",
        lambda s: {"encoder_hidden_states": s.noise(BATCH, 2, WORDS, WIDTH)},
        {"injection_layer_ids": (1,)},
    ),
    "ChromaTransformer2DModel": Family("BLC", lambda s: {"attention_mask": s.mask(WORDS + s.tokens)}),
    "ChronoEditTransformer3DModel": Family("BCFHW", _wan_image),
    "CogVideoXTransformer3DModel": Family(
        "BFCHW",
        lambda s: _rotary(s) | {"ofs": s.steps(BATCH) if s.config.get("ofs_embed_dim") else None},
        {"max_text_seq_length": WORDS, "sample_height": 2, "sample_width": 14, "sample_frames": 17},
    ),
    "CogView4Transformer2DModel": Family("BCHW", lambda s: {"attention_mask": s.mask()}),
    "ConsisIDTransformer3DModel": Family("BFCHW", _rotary, {"max_text_seq_length": WORDS, "is_train_face": False}),
    "Cosmos3OmniTransformer": Family(
        "BCFHW",
        _cosmos3,
        {"vocab_size": 16, "latent_channel": 4, "patch_latent_dim": 16, "rope_axes_dim": [6, 5, 5]}
        | {"rope_scaling": None, "latent_patch_size": 2},
    ),
    "CosmosTransformer3DModel": Family(
        "BCFHW",
        lambda s: {"padding_mask": s.steps(1, 1, s.height, s.width), "attention_mask": s.mask()},
        variants={"a time step for each frame": lambda s: {"timestep": s.steps(BATCH, 1, s.frames, 1, 1)}},
    ),
    "DiTTransformer2DModel": Family("BCHW", lambda s: _SQUARE(s) | {"class_labels": torch.arange(BATCH)}),
    "DreamLiteTransformer2DModel": Family("BCHW", config=_UNET | {"cross_attention_dim": WIDTH}),
    "EasyAnimateTransformer3DModel": Family("BCFHW", config={"in_channels": 4, "out_channels": 4, "patch_size": 2}),
    "ErnieImageTransformer2DModel": Family("BCHW", lambda s: {"text_bth": s.text(), "text_lens": s.mask().sum(1)}),
    "FluxTransformer2DModel": Family("BLC", variants=_control("controlnet_block_samples")),
    "GlmImageTransformer2DModel": Family(
        "BCHW",
        lambda s: {"prior_token_id": s.places(BATCH, s.tokens).long(), "prior_token_drop": torch.tensor([False, True])},
    ),
    "HiDreamImageTransformer2DModel": Family(
        "BCHW",
        lambda s: {
            "img_ids": None,
            "encoder_hidden_states_t5": s.text("text_emb_dim"),
            "encoder_hidden_states_llama3": s.noise(2, BATCH, WORDS, WIDTH),
            "pooled_embeds": s.noise(BATCH, WIDTH),
        },
        {"patch_size": 2, "in_channels": 4, "caption_channels": [WIDTH] * 2, "llama_layers": [0, 1, 0, 1]}
        | {"axes_dims_rope": (12, 10, 10), "max_resolution": (16, 16)},
    ),
    "HunyuanDiT2DModel": Family(
        "BCHW",
        lambda s: {
            "text_embedding_mask": s.mask(),
            "encoder_hidden_states_t5": s.text(),
            "text_embedding_mask_t5": s.mask(),
            **_rotary(s),
        },
        {"in_channels": 4, "patch_size": 2, "text_len": WORDS, "text_len_t5": WORDS, "num_layers": 4}
        | {"use_style_cond_and_image_meta_size": False},
    ),
    "HunyuanVideo15Transformer3DModel": Family(
        "BCFHW",
        lambda s: {
            "encoder_hidden_states_2": s.text(words=4),
            "encoder_attention_mask_2": s.mask(4),
            "image_embeds": s.text(words=2),
        },
    ),
    "HunyuanVideoFramepackTransformer3DModel": Family(
        "BCFHW", _framepack, {"has_clean_x_embedder": True, "has_image_proj": True}
    ),
    "Ideogram4Transformer2DModel": Family("BLC", _ideogram, {"mrope_section": (4, 4, 4)}),
    "Kandinsky5Transformer3DModel": Family("BFHWC", _kandinsky, {"visual_cond": False}),
    "Kandinsky6Transformer3DModel": Family("BFHWC", config={"visual_cond": False}),
    "KandinskyS2VTransformer3DModel": Family(
        "BFHWC", _speech_to_video, {"enable_framepack": False, "audio_inject_layers": (0,)}
    ),
    "Krea2Transformer2DModel": Family(
        "BLC",
        lambda s: {
            "encoder_hidden_states": s.noise(BATCH, WORDS, s.size("num_text_layers"), WIDTH),
            "position_ids": s.places(WORDS + s.tokens),
        },
    ),
    "LatteTransformer3DModel": Family(
        "BCFHW",
        lambda s: {"encoder_attention_mask": None},
        {"in_channels": 4, "out_channels": 4, "patch_size": 2, "video_length": 5}
        | {"cross_attention_dim": WIDTH, "caption_channels": WIDTH, "norm_type": "ada_norm_single"},
    ),
    "LTX2VideoTransformer3DModel": Family("BLC", _ltx2, variants=_BY_TOKEN),
    "LTXVideoTransformer3DModel": Family("BLC", variants=_BY_TOKEN),
    "LuminaNextDiT2DModel": Family(
        "BCHW",
        lambda s: {
            "image_rotary_emb": torch.polar(torch.ones(()), s.noise(8, 8, HEAD_DIM // 2)),
            "cross_attention_kwargs": {},
        },
        {"num_kv_heads": 3},
    ),
    "MiniMaxH3ImageTransformer2DModel": Family("BLC", lambda s: _minimax(s, "image_indices", 0), {"rope_freq_dim": 4}),
    "MiniMaxH3Transformer3DModel": Family("BLC", lambda s: _minimax(s, "video_indices", 5), {"rope_freq_dim": 4}),
    "MiniMaxMusic3Transformer1DModel": Family(
        "BCL", lambda s: {"encoder_hidden_states": s.text(words=s.tokens)}, {"rotary_dim": 12}
    ),
    "PixArtTransformer2DModel": Family("BCHW", lambda s: _ADDED, {"use_additional_conditions": False}),
    "PRXTransformer2DModel": Family("BCHW", lambda s: {"attention_mask": s.mask()}, {"axes_dim": [16, 16]}),
    "QwenImageTransformer2DModel": Family("BLC", variants=_control("controlnet_block_samples")),
    "SanaWMLTX2RefinerTransformer3DModel": Family(
        "BLC", lambda s: {"video_rotary_emb": (s.noise(BATCH, s.tokens, WIDTH), s.noise(BATCH, s.tokens, WIDTH))}
    ),
    "SanaWMTransformer3DModel": Family("BCFHW", lambda s: {"timestep": s.steps(BATCH, 1, s.frames)}),
    "SD3Transformer2DModel": Family("BCHW", variants=_control("block_controlnet_hidden_states")),
    "SkyReelsV2Transformer3DModel": Family("BCFHW", lambda s: _wan_image(s) | {"fps": [0] * BATCH}),
    "StableAudio3DiTModel": Family("BCL", lambda s: {"global_hidden_states": s.noise(BATCH, WIDTH)}),
    "StableAudioDiTModel": Family("BCL", lambda s: {"global_hidden_states": s.text(words=1)}),
    "Transformer2DModel": Family("BCHW", config=_UNET | {"cross_attention_dim": WIDTH}),
    "TransformerTemporalModel": Family("BCHW", lambda s: {"encoder_hidden_states": None, "num_frames": BATCH}, _UNET),
    "WanAnimateTransformer3DModel": Family(
        "BCFHW",
        _wan_animate,
        {"motion_encoder_size": 8, "motion_encoder_channel_sizes": {"4": 8, "8": 8}, "inject_face_latents_blocks": 1}
        | {"added_kv_proj_dim": WIDTH},
    ),
    "WanTransformer3DModel": Family("BCFHW", _wan_image, variants=_BY_TOKEN),
    "WanVACETransformer3DModel": Family(
        "BCFHW",
        lambda s: {"control_hidden_states": s.latents(s.size("vace_in_channels"), F=s.frames - 1)},
        {"vace_layers": [0, 1]},
    ),
    "ZImageTransformer2DModel": Family(
        "BCFHW",
        lambda s: {"x": list(s.latents(F=1, H=10, W=14)), "t": s.steps(BATCH), "cap_feats": list(s.text())},
    ),
}
