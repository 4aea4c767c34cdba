"""Layers that mix tokens outside attention: a short convolution and a recurrence."""

from sp_train.models.mixers.delta_net import shard_delta_net

# For `Adapter.mixers`.
DELTA_NETS = dict.fromkeys(
    (f"{family}GatedDeltaNet" for family in ("Qwen3Next", "Qwen3_5", "Qwen3_5Moe", "OlmoHybrid", "LaraMini")),
    shard_delta_net,
)
