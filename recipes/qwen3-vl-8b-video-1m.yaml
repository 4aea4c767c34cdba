# Qwen3-VL-8B on videos of up to 1M tokens: 160 minutes at one frame a second.
# Hardware: four nodes of eight 80 GB GPUs, as predicted by
#   sp-train plan recipes/qwen3-vl-8b-video-1m.yaml --devices 32 --memory 80GB --model recipes/models/qwen3-vl-8b.json
extends: qwen3-vl-8b-video-128k.yaml
output: outputs/qwen3-vl-8b-video-1m
size: 32
config_overrides: {max_position_embeddings: 1048576}  # or a server would refuse so long a prompt
data:
  max_length: 1048576
  max_frames: 9600  # a video's budget: 4,800 pairs x 208 tokens = 998K tokens
training:
  gradient_accumulation_steps: 2
  save_steps: 10
