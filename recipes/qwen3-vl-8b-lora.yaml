# LoRA on the language model of Qwen3-VL-8B, on two devices, with videos of up to 64K tokens.
# Hardware: two 80 GB GPUs, as predicted by
#   sp-train plan recipes/models/qwen3-vl-8b.json --tokens 64K --devices 2 --size 2 --memory 80GB --zero 2 --freeze-vision --lora-rank 32
extends: qwen3-vl-8b-video-128k.yaml
output: outputs/qwen3-vl-8b-lora
size: 2
lora: {r: 32, lora_alpha: 64}
data:
  max_length: 65536
  max_frames: 600  # a video's budget: 300 pairs x 208 tokens = 62K tokens
training:
  learning_rate: 1.0e-4
