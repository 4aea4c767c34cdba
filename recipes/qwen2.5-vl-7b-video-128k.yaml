# Qwen2.5-VL-7B on videos of up to 128K tokens: 16 minutes at one frame a second.
# Hardware: one node of eight 80 GB GPUs, as predicted by
#   sp-train plan recipes/qwen2.5-vl-7b-video-128k.yaml --devices 8 --memory 80GB --model recipes/models/qwen2.5-vl-7b.json
model: Qwen/Qwen2.5-VL-7B-Instruct
output: outputs/qwen2.5-vl-7b-video-128k
size: 8
deepspeed: zero2
freeze_vision: true
save_minutes: 30
data:
  train: data/videos.jsonl
  max_length: 131072
  fps: 1
  # A video's budget: 480 pairs of frames x at most 256 tokens = 123K tokens.
  max_frames: 960
  max_pixels: 200704  # 448 x 448, in any shape
training:
  gradient_accumulation_steps: 8
  learning_rate: 1.0e-5
  lr_scheduler_type: cosine
  warmup_steps: 0.03
  save_steps: 50
  dataloader_num_workers: 4  # and each rank decodes on as many threads
