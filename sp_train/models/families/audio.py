"""Where the tested families' audio can be cut.

No trial can find that, since it depends on the published tower's depth and windows, which a shrunken one lacks.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from sp_train.compat.towers import omni_audio_tokens
from sp_train.models.media.audio import AudioTower, Cuts

SHORTEST_SPAN = 128  # features of a piece, for a tower that could be cut anywhere


def _windows(backbone: Any) -> Cuts:
    """Qwen3 attends across several chunks. Qwen2.5 attends within one, and then pools four frames into a feature."""
    config = backbone.config.audio_config
    chunk = 2 * config.n_window
    window = config.n_window_infer // chunk * chunk if hasattr(config, "n_window_infer") else math.lcm(chunk, 4)
    return Cuts(config.num_mel_bins, window, partial(omni_audio_tokens, backbone.audio_tower), chunk=chunk)


def _conformer(backbone: Any) -> Cuts:
    """Each layer attends and convolves. Before them, two convolutions with a stride of 2 look one feature back."""
    config = backbone.config.audio_config
    layers, block, stride = config.num_hidden_layers, config.attention_chunk_size, 4
    back = layers * (config.attention_context_left - 1 + config.conv_kernel_size - 1) + 1
    before, after = (math.ceil(x / block) * block * stride for x in (back, layers * config.attention_context_right))
    span = 4 * (before + after)  # the published tower takes 30 seconds in one piece
    return Cuts(config.subsampling_conv_channels[0], span, partial(_strided, stride), before, after)


def _single_frames(backbone: Any) -> Cuts:
    return Cuts(backbone.config.audio_config.audio_embed_dim, SHORTEST_SPAN, list)


def _strided(stride: int, lengths: Sequence[int]) -> list[int]:
    return [math.ceil(length / stride) for length in lengths]


OMNI_AUDIO = AudioTower("input_features", "feature_attention_mask", _windows, time_axis=2)
GEMMA4_AUDIO = AudioTower("input_features", "input_features_mask", _conformer)
GEMMA4_UNIFIED_AUDIO = AudioTower("input_features", "input_features_mask", _single_frames)
