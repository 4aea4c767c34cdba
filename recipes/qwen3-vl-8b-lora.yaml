# LoRA on the language model of Qwen3-VL-8B, on two devices, with videos of up to 64K tokens.
# Hardware: two 80 GB GPUs, as predicted by
#   sp-train plan recipes/qwen3-vl-8b-lora.yaml --devices 2 --memory 80GB --model recipes/models/qwen3-vl-8b.json
extends: qwen3-vl-8b-video-128k.yaml
output: outputs/qwen3-vl-8b-lora
size: 2
lora: {r: 32, lora_alpha: 64}
data:
  max_length: 65536
  max_frames: 600  # a video's budget: 300 pairs x 208 tokens = 62K tokens
training:
  learning_rate: 1.0e-4
