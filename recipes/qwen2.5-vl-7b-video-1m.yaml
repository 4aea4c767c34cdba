# Qwen2.5-VL-7B on videos of up to 1M tokens: 130 minutes at one frame a second.
# Hardware: four nodes of eight 80 GB GPUs, as predicted by
#   sp-train plan recipes/qwen2.5-vl-7b-video-1m.yaml --devices 32 --memory 80GB --model recipes/models/qwen2.5-vl-7b.json
extends: qwen2.5-vl-7b-video-128k.yaml
output: outputs/qwen2.5-vl-7b-video-1m
size: 32
config_overrides: {max_position_embeddings: 1048576}  # or a server would refuse so long a prompt
data:
  max_length: 1048576
  max_frames: 7800  # a video's budget: 3,900 pairs x 256 tokens = 998K tokens
training:
  gradient_accumulation_steps: 2
  save_steps: 10
