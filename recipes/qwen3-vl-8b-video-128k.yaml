# Qwen3-VL-8B on videos of up to 128K tokens: 20 minutes at one frame a second.
# Hardware: one node of eight 80 GB GPUs, as predicted by
#   sp-train plan recipes/qwen3-vl-8b-video-128k.yaml --devices 8 --memory 80GB --model recipes/models/qwen3-vl-8b.json
model: Qwen/Qwen3-VL-8B-Instruct
output: outputs/qwen3-vl-8b-video-128k
size: 8
deepspeed: zero2
freeze_vision: true
save_minutes: 30
data:
  train: data/videos.jsonl
  max_length: 131072
  fps: 1
  # A video's budget: 600 pairs of frames x (at most 196 tokens, and about 12 for the time stamp) = 125K tokens.
  max_frames: 1200
  max_pixels: 200704  # 448 x 448, in any shape
training:
  gradient_accumulation_steps: 8
  learning_rate: 1.0e-5
  lr_scheduler_type: cosine
  warmup_steps: 0.03
  save_steps: 50
  dataloader_num_workers: 4  # and each rank decodes on as many threads
