"""Wan-14B at the length of a minute of 720p, through each accelerator's kernel class, on tensors with no values."""

import pytest

from sp_train.settings import parse_settings, read_config

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("kernel", "config"), [("cudnn", "wan-lora.json"), ("ascend", "ascend-wan-lora.json")])
def test_a_minute_of_720p_leaves_room_for_the_weights_on_8_devices_of_80_gb(kernel, config):
    """With offload, three blocks have the peak of forty."""
    from scripts.rehearse_wan import CONFIG, rehearse

    settings = parse_settings(read_config(CONFIG.with_name(config)), {})
    prediction = rehearse(60, 720, 1280, 8, settings, kernel, layers=3)
    assert prediction.tokens == 241 * 45 * 80
    assert 10e9 < prediction.activations < 45e9
