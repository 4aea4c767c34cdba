"""A tiny model of each multimodal family, and samples and batches in the form that its processor gives them."""

from collections import defaultdict

import torch
from torch.nn.functional import pad
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.families.configs import QWEN_INDEXER
from tests.support.parity import TINY, VOCABULARY, model_pair

IMAGE, VIDEO, START, END = range(VOCABULARY - 4, VOCABULARY)
AUDIO, AUDIO_START, AUDIO_END = range(VOCABULARY, VOCABULARY + 3)  # the families that hear have a larger vocabulary
PER_TOKEN = ("input_ids", "labels", "mm_token_type_ids", "token_type_ids")
WIDE = {"initializer_range": 0.1}

TILE_TOWER = {"hidden_size": 16, "intermediate_size": 20, "num_hidden_layers": 2, "num_attention_heads": 2} | WIDE
TILE_TOWER |= {"image_size": 8, "patch_size": 2}
GRID_TOWER = {"depth": 2, "hidden_size": 16, "intermediate_size": 20, "num_heads": 2, "patch_size": 2} | WIDE
GRID_TOWER |= {"out_hidden_size": TINY["hidden_size"]}
DEEPSTACK = GRID_TOWER | {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 9}
# Heads of 8 out of a width of 24, for the families that take no head_dim.
MROPE = TINY | {"num_attention_heads": 3, "num_key_value_heads": 1}
ROPE = {"rope_type": "default", "rope_theta": 20.0, "mrope_section": [2, 1, 1]}


def _grids(text=(), tower=GRID_TOWER, rope=()):
    return {
        "text_config": MROPE | {"rope_parameters": ROPE | dict(rope)} | dict(text),
        "vision_config": tower,
        "image_token_id": IMAGE,
        "video_token_id": VIDEO,
    }


def _tiles(text, tower=(), token="image_token_id", **rest):
    return {"text_config": TINY | text, "vision_config": TILE_TOWER | dict(tower), token: IMAGE} | rest


MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
DELTA_NET = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
DELTA_NET |= {"linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
INDEXER = DELTA_NET | QWEN_INDEXER | {"layer_types": ["linear_attention", "indexed_attention"]}
SHARED = {"shared_expert_intermediate_size": 8}
PARTIAL = {"partial_rotary_factor": 0.75, "mrope_section": [1, 1, 1]}
LLAMA, QWEN2 = {"model_type": "llama"}, {"model_type": "qwen2"}
HEARING = {"vocab_size": AUDIO_END + 1}
TOKENS = {"image_token_id": IMAGE, "video_token_id": VIDEO, "audio_token_id": AUDIO}
MELS = 8

GEMMA4 = TINY | HEARING | {"sliding_window": 3, "global_head_dim": 16, "use_bidirectional_attention": "vision"}
GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"], "final_logit_softcapping": 5.0}
GEMMA4 |= {"rms_norm_eps": 1e-3}  # it normalises each narrow head, which magnifies rounding where one is near zero
# What only the smaller published models have: an embedding for each layer, and layers that use an earlier one's keys.
ON_DEVICE = {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": AUDIO_END + 1, "num_kv_shared_layers": 2}
ON_DEVICE |= {"num_hidden_layers": 4, "layer_types": GEMMA4["layer_types"] * 2}
PLACED_TOWER = {"hidden_size": 16, "intermediate_size": 20, "num_hidden_layers": 2, "num_attention_heads": 2} | WIDE
PLACED_TOWER |= {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 2, "pooling_kernel_size": 2}
PLACED_TOWER |= {"position_embedding_size": 32, "rms_norm_eps": 1e-2}
# A feature reaches 10 features back and 2 ahead, so a piece has 48 of its own.
CONFORMER = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "output_proj_dims": 12} | WIDE
CONFORMER |= {"subsampling_conv_channels": [MELS, 16], "conv_kernel_size": 3, "attention_chunk_size": 2}
CONFORMER |= {"attention_context_left": 3, "attention_context_right": 1}
GEMMA4_BRANCH_NORMS = ("post_attention_layernorm", "post_feedforward_layernorm", "post_per_layer_input_norm")
GEMMA4_BRANCH_NORMS += ("per_layer_projection_norm", "post_layer_norm", "norm_post_attn", "conv_norm")
MUSE = {"sliding_window": 3, "qk_scale_factor": 1.5}  # its own 3.87 magnifies rounding on random weights
MUSE_TOWER = {"hidden_size": 16, "intermediate_size": 20, "num_hidden_layers": 2, "num_attention_heads": 2} | WIDE
MUSE_TOWER |= {"patch_size": 2, "pos_emb_height": 3, "pos_emb_width": 3}  # which is also the side of a window
WHISPER = {"num_mel_bins": MELS, "d_model": 16, "encoder_layers": 2, "encoder_attention_heads": 2} | WIDE
WHISPER |= {"encoder_ffn_dim": 20, "output_dim": TINY["hidden_size"]}


def _omni(text, tower, audio):
    marks = {"vision_start_token_id": START, "audio_start_token_id": AUDIO_START, "position_id_per_seconds": 5}
    return _grids(HEARING | text, tower) | TOKENS | marks | WIDE | {"audio_config": WHISPER | audio}


CONFIGS = {
    "idefics3": _tiles(LLAMA, scale_factor=2, pad_token_id=0),
    "smolvlm": _tiles(LLAMA, scale_factor=2, pad_token_id=0),
    "qwen2_5_vl": _grids(tower=GRID_TOWER | {"fullatt_block_indexes": [1], "window_size": 8, "tokens_per_second": 2}),
    "qwen3_vl": _grids(tower=DEEPSTACK),
    "qwen2_vl": _grids(tower={"depth": 2, "embed_dim": 16, "hidden_size": 24, "num_heads": 2, "patch_size": 2} | WIDE),
    "qwen3_vl_moe": _grids(MOE, DEEPSTACK),
    "qwen3_5": _grids(DELTA_NET, GRID_TOWER | {"num_position_embeddings": 9}, PARTIAL),
    "qwen3_5_moe": _grids(DELTA_NET | MOE | SHARED, GRID_TOWER | {"num_position_embeddings": 9}, PARTIAL),
    "qwen4": _grids(INDEXER, GRID_TOWER | {"num_position_embeddings": 9}, PARTIAL),
    "qwen4_moe": _grids(INDEXER | MOE | SHARED, GRID_TOWER | {"num_position_embeddings": 9}, PARTIAL),
    "glm4v": _grids(tower=GRID_TOWER | {"image_size": 8}),
    "llava": _tiles(LLAMA, {"model_type": "clip_vision_model"}, "image_token_index"),
    "llava_onevision": _tiles(
        QWEN2,
        {"model_type": "siglip_vision_model", "vision_use_head": False},
        "image_token_index",
        video_token_index=VIDEO,
        image_grid_pinpoints=[[8, 16], [16, 8]],
    ),
    "internvl": _tiles(QWEN2, {"image_size": [8, 8], "patch_size": [2, 2]}),
    "gemma3": _tiles(
        {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"], "query_pre_attn_scalar": 8},
        {"vision_use_head": False},
        "image_token_index",
        mm_tokens_per_image=4,
    ),
    "gemma4": {"text_config": GEMMA4 | ON_DEVICE, "vision_config": PLACED_TOWER, "audio_config": CONFORMER} | TOKENS,
    "gemma4_unified": TOKENS
    | {
        "text_config": GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
        "vision_config": {"patch_size": 2, "pooling_kernel_size": 2, "mm_embed_dim": 16, "output_proj_dims": 16},
        "audio_config": {"audio_embed_dim": MELS},
    },
    "muse_glimmer": _tiles(MUSE, video_token_id=VIDEO, out_hidden_size=64, projector_hidden_size=16)
    | {"vision_config": MUSE_TOWER},
    "qwen2_5_omni_thinker": _omni({}, GRID_TOWER | {"fullatt_block_indexes": [1], "window_size": 8}, {"n_window": 10}),
    "qwen3_omni_moe_thinker": _omni(MOE, DEEPSTACK, {"n_window_infer": 200, "downsample_hidden_size": 4}),
}
HEARING_FAMILIES = [family for family, config in CONFIGS.items() if "audio_config" in config]
GRID_FAMILIES = [family for family, config in CONFIGS.items() if "depth" in config["vision_config"]]
GRID_FAMILIES = [family for family in GRID_FAMILIES if "omni" not in family]


def vision_config(family, **tower):
    config = CONFIGS[family]
    return AutoConfig.for_model(family, **config | {"vision_config": config["vision_config"] | tower})


def large_gemma4():
    """As the larger published models are: with experts, and with nothing but hidden states between the layers."""
    experts = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
    text = GEMMA4 | experts | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
    return AutoConfig.for_model("gemma4", **CONFIGS["gemma4"] | {"text_config": text, "audio_config": None})


def unhide_images(model):
    """Gemma3's projector starts at zero, Gemma 4 sees all places alike, and a delta net forgets within a token."""
    for name, parameter in model.named_parameters():
        if name.endswith(("mm_input_projection_weight", "patch_embedder.position_embedding_table", "pos_embedding")):
            torch.nn.init.normal_(parameter, std=0.1)
        if "audio_tower.conv" in name:  # the biases of Omni's convolutions show in a short chunk's padding
            torch.nn.init.normal_(parameter, std=0.3)
        if name.endswith("embedding_projection.weight"):  # Gemma 4's starts so small that a step of SGD is unstable
            torch.nn.init.normal_(parameter, std=0.2)
        if name.endswith("q_norm.weight") and "gemma4" in model.config.model_type:  # it scales scores by nothing else
            torch.nn.init.constant_(parameter, 8**-0.5)
        if name.removesuffix(".weight").endswith(GEMMA4_BRANCH_NORMS) and "gemma4" in model.config.model_type:
            # At 1, a last bit of the weights changes the plain model's own gradients by more than the tests' bound.
            torch.nn.init.constant_(parameter, 0.2)
        if name.endswith("A_log"):
            torch.nn.init.constant_(parameter, -2.5)
    return model


def vision_pair(family, attention="sp_auto", prepare=lambda model: model, config=None, **settings):
    config = config or vision_config(family)
    return model_pair(
        config, attention, lambda model: prepare(unhide_images(model)), AutoModelForImageTextToText, **settings
    )


def watching(hook):
    """Passes a hook that only looks for one of sp_train's own. Any other makes every rank run the whole tower."""
    members = {"__module__": "sp_train.tests", "__call__": lambda _, *args: hook(*args)}
    return type("Watching", (), members)()


def image(height=1, width=1):
    """In tokens for the families that take any size. The others make that many tiles."""
    return "image", 1, height, width


def video(frames, height=1, width=2):
    return "video", frames, height, width


def audio(frames):
    return "audio", frames, 0, 0


def talking(frames, audio_frames):
    """A video with its sound track, which Omni interleaves."""
    return "talking", frames, audio_frames, 0


def audio_tokens(family, frames):
    if family == "qwen3_omni_moe_thinker":
        return frames // 100 * 13 + -(frames % 100 // -8)
    return {"gemma4": -(frames // -4), "gemma4_unified": frames, "qwen2_5_omni_thinker": (frames + 1) // 4}[family]


def _audio(family, frames, random):
    ids = [AUDIO_START, *[AUDIO] * audio_tokens(family, frames), AUDIO_END]
    if "omni" in family:
        return ids, {"input_features": random(1, MELS, frames), "feature_attention_mask": torch.ones(1, frames).int()}
    return ids, {"input_features": random(1, frames, MELS), "input_features_mask": torch.ones(1, frames).bool()}


def _placed_media(family, kind, frames, height, width, random, alone):
    if kind == "audio":
        return _audio(family, frames, random)
    side, values = (2, 12) if family == "gemma4" else (1, 48)
    places = torch.cartesian_prod(torch.arange(side * height), torch.arange(side * width)).flip(1)
    padding = (0, 0, 0, 9 * side**2 - len(places))
    tensors = {
        "pixel_values" + "_videos" * (kind == "video"): pad(random(frames, len(places), values), padding),
        f"{kind}_position_ids": pad(places, padding, value=-1).repeat(frames, 1, 1),
    }
    if kind == "image":
        return [IMAGE] * height * width, tensors
    return [5, *[VIDEO] * height * width] * frames, tensors | {"num_frames_per_video": torch.tensor([frames])}


def _omni_media(family, kind, frames, height, width, random, alone):
    if kind == "audio":
        return _audio(family, frames, random)
    if kind != "talking":
        ids, tensors = _grid_media("qwen2", kind, frames, height, width, random, alone)
        return [START, *ids, END], tensors | ({"video_second_per_grid": torch.tensor([0.7])} if kind == "video" else {})
    (_, *seen, _), pictures = _omni_media(family, "video", frames, 1, 2, random, alone)
    (_, *heard, _), sound = _audio(family, height, random)
    return [START, AUDIO_START, *seen[:2], *heard[:3], *seen[2:], *heard[3:], AUDIO_END, END], pictures | sound


def _grid_media(family, kind, frames, height, width, random, alone):
    token = VIDEO if kind == "video" and family != "glm4v" else IMAGE
    ids = [token] * height * width * frames
    if kind == "video" and not family.startswith("qwen2"):  # a timestamp stands before each frame
        ids = [5, *[token] * height * width] * frames
    tensors = {
        "pixel_values" + "_videos" * (kind == "video"): random(frames * height * width * 4, 24),
        f"{kind}_grid_thw": torch.tensor([[frames, 2 * height, 2 * width]]),
    }
    if kind == "video" and family == "qwen2_5_vl":
        tensors["second_per_grid_ts"] = torch.tensor([0.5 * frames])
    return ids, tensors


def _tile_media(family, kind, frames, height, width, random, alone):
    tiles = random(frames if kind == "video" else height * width, 3, 8, 8)
    ids = [5, *[IMAGE] * (16 if family == "llava" else 4)] * len(tiles)
    if family not in ("idefics3", "smolvlm"):
        return ids, {"pixel_values": tiles}
    masks = torch.ones(len(tiles), 8, 8, dtype=torch.bool)
    masks[-1, 6:] = False
    return ids, {"pixel_values": tiles, "pixel_attention_mask": masks}


def _onevision_media(family, kind, frames, height, width, random, alone):
    if kind == "video":  # a batch's videos are equally long, so a longer one is given as several
        clips = -(-frames // 4)
        return [VIDEO] * (4 * 4 + 1) * clips, {"pixel_values_videos": random(clips, 4, 3, 8, 8)}
    tiles = random(1, 3, 3, 8, 8)
    tiles[:, 1:] *= alone
    size, rows = ([16, 8], 8) if height > width else ([8, 16], 4)
    return [IMAGE] * (16 + (32 + rows if alone else 1)), {"pixel_values": tiles, "image_sizes": torch.tensor([size])}


def sample(family, *parts, seed=0):
    """A batch of one row. A part is a number of text tokens, or what `image`, `video`, `audio` or `talking` gives."""
    generator = torch.Generator().manual_seed(seed)
    media = _grid_media if family in GRID_FAMILIES else _onevision_media if "onevision" in family else _tile_media
    if family in HEARING_FAMILIES or family == "muse_glimmer":
        media = _omni_media if "omni" in family else _placed_media if "gemma4" in family else _grid_media
    images = sum(not isinstance(part, int) and part[0] == "image" for part in parts)
    ids, types, found = [], [], defaultdict(list)
    for part in parts:
        if isinstance(part, int):
            new, kind = torch.randint(3, IMAGE, (part,), generator=generator).tolist(), 0
        else:
            new, tensors = media(family, *part, lambda *shape: torch.randn(shape, generator=generator), images == 1)
            kind = {"video": 2, "audio": 3}.get(part[0], 1) if family in GRID_FAMILIES or "gemma4" in family else 1
            for key, tensor in tensors.items():
                found[key].append(tensor)
        ids += new
        types += [kind * (token in (IMAGE, VIDEO, AUDIO)) for token in new]

    row = {key: _joined(tensors) for key, tensors in found.items()}
    if "pixel_attention_mask" in row:
        row = {key: tensor[None] for key, tensor in row.items()}
    if "image_sizes" in row:
        row["batch_num_images"] = torch.tensor([images])
    row["input_ids"] = torch.tensor([ids])
    row["labels"] = row["input_ids"].masked_fill(row["input_ids"] >= IMAGE, -100)
    row["labels"][0, 0] = -100
    if "omni" in family:  # with no mask, the model gives an image's tokens the positions of text
        row["attention_mask"] = torch.ones_like(row["labels"])
        row |= (
            {"use_audio_in_video": True} if any(part[0] == "talking" for part in parts if type(part) is tuple) else {}
        )
    if family in GRID_FAMILIES or family.startswith("gemma"):
        row["token_type_ids" if family == "gemma3" else "mm_token_type_ids"] = torch.tensor([types])
    return row


def _joined(tensors):
    """Clips are padded to the longest."""
    shape = torch.tensor([tensor.shape for tensor in tensors]).amax(0)
    gaps = [(shape - torch.tensor(tensor.shape))[1:].flip(0).tolist() for tensor in tensors]
    return torch.cat([pad(x, [n for gap in own for n in (0, gap)]) for x, own in zip(tensors, gaps, strict=True)])


def _media_of(samples):
    joined = {"use_audio_in_video": True} if any("use_audio_in_video" in row for row in samples) else {}
    for key in dict.fromkeys(
        key for row in samples for key in row if key not in (*PER_TOKEN, "attention_mask", *joined)
    ):
        tensors = [row[key] for row in samples if key in row]
        if any("pixel_attention_mask" in row for row in samples):  # each row is filled up with tiles of zeros
            most = max(tensor.shape[1] for tensor in tensors)
            tensors = [row.get(key, tensors[0][:, :0]) for row in samples]
            tensors = [pad(tensor, (0, 0) * (tensor.ndim - 2) + (0, most - tensor.shape[1])) for tensor in tensors]
        joined[key] = _joined(tensors)
    return joined


def padded(samples, side="right"):
    longest = max(row["input_ids"].shape[1] for row in samples)

    def stack(rows, value=0):
        gaps = [longest - row.shape[1] for row in rows]
        sides = [(0, gap) if side == "right" else (gap, 0) for gap in gaps]
        return torch.cat([pad(row, where, value=value) for row, where in zip(rows, sides, strict=True)])

    keys = [key for key in PER_TOKEN if key in samples[0]]
    batch = {key: stack([row[key] for row in samples], -100 * (key == "labels")) for key in keys}
    return batch | {"attention_mask": stack([torch.ones_like(row["labels"]) for row in samples])} | _media_of(samples)


def packed(samples, by="position_ids"):
    batch = {key: torch.cat([row[key] for row in samples], 1) for key in PER_TOKEN if key in samples[0]}
    lengths = [row["input_ids"].shape[1] for row in samples]
    if by == "position_ids":
        batch[by] = torch.cat([torch.arange(length) for length in lengths])[None]
    else:
        batch[by] = torch.tensor([0, *lengths]).cumsum(0).int()
    return batch | _media_of(samples)


def vision_cases(family):
    """Name -> (a batch, the batches that the plain model runs in its place)."""
    rows = [
        sample(family, 2, image(2, 3), 3, image(1, 2), 4, seed=1),
        sample(family, 7, seed=2),
        sample(family, 1, video(3), 5, video(2, 2, 1), 2, seed=3),
        sample(family, 3, image(2, 1), 2, seed=4),
    ]
    touching = [sample(family, 4, image(1, 2), seed=5), sample(family, image(2, 1), 3, seed=6)]
    straddling = sample(family, 2, image(3, 2), 3, seed=7)
    cases = {
        "one image across the cut": (straddling, [straddling]),
        "text only": (rows[1], [rows[1]]),
        "right padding": (padded(rows), rows),
        "left padding": (padded(rows, "left"), rows),
        "packed": (packed(rows), rows),
        "packed by cu_seq_lens_q, image against image": (packed(touching, "cu_seq_lens_q"), touching),
    }
    if family != "glm4v":  # the plain model takes no batch with both
        both = sample(family, 1, video(4), 2, image(2, 2), 3, video(1), 2, seed=8)
        cases["image and video in one sample"] = both, [both]
    return cases


def audio_cases(family):
    """The same for audio, with clips of several pieces and of a fraction of one."""
    rows = [
        sample(family, 2, audio(431), 3, audio(9), 2, seed=1),
        sample(family, 5, seed=2),
        sample(family, 1, audio(118), image(2, 1), 3, seed=3),
    ]
    short = padded([sample(family, 2, audio(13), 3, audio(5), 2, seed=4), sample(family, 1, audio(37), 2, seed=5)])
    tail = sample(family, 1, audio(201), 3, seed=6)
    cases = {
        "left padding": (padded(rows, "left"), rows),
        "packed": (packed(rows), rows),
        "short clips only": (short, [short]),
        "one frame in the last piece": (tail, [tail]),
    }
    if "omni" in family:
        talks = [
            sample(family, 1, video(2), 2, audio(100), 2, seed=7),
            sample(family, 2, audio(104), talking(5, 230), 3, seed=8),
            sample(family, 1, image(1, 2), talking(2, 110), 2, seed=9),
        ]
        cases["sound tracks beside a silent video, packed"] = packed(talks), talks
        cases["sound tracks, padded"] = padded(talks[1:]), [padded(talks[1:])]
    return cases
