"""Wan-14B at the length of a minute of 720p, through each accelerator's kernel class, on tensors with no values."""

import pytest
import torch.distributed as dist

from sp_train.settings import parse_settings, read_config

pytestmark = pytest.mark.slow


def rehearse_a_minute():
    """Each worker plays another kernel. With offload, three blocks have the peak of forty."""
    from scripts.rehearse_wan import CONFIG, rehearse

    kernel, config = [("cudnn", "wan-lora.json"), ("ascend", "ascend-wan-lora.json")][dist.get_rank()]
    prediction = rehearse(60, 720, 1280, 8, parse_settings(read_config(CONFIG.with_name(config)), {}), kernel, layers=3)
    return prediction.tokens, prediction.activations


def test_a_minute_of_720p_leaves_room_for_the_weights_on_8_devices_of_80_gb(ranks):
    for tokens, activations in ranks(2, rehearse_a_minute):
        assert tokens == 241 * 45 * 80
        assert 10e9 < activations < 45e9
