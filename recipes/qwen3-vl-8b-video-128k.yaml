# Qwen3-VL-8B on videos of up to 128K tokens: 20 minutes at one frame a second.
# Hardware: one node of eight 80 GB GPUs, as predicted by
#   sp-train plan recipes/models/qwen3-vl-8b.json --tokens 128K --devices 8 --size 8 --memory 80GB --zero 2 --freeze-vision
model: Qwen/Qwen3-VL-8B-Instruct
output: outputs/qwen3-vl-8b-video-128k
size: 8
deepspeed: zero2
freeze_vision: true
data:
  train: data/videos.jsonl
  max_length: 131072
  fps: 1
  max_frames: 1200
  max_pixels: 200704  # 448 x 448: two frames make 196 tokens
  # The processor's budget is for the whole video, and its default would shrink these to 12K tokens.
  video_kwargs: {size: {shortest_edge: 4096, longest_edge: 240844800}}  # max_frames x max_pixels
training:
  gradient_accumulation_steps: 8
  learning_rate: 1.0e-5
  lr_scheduler_type: cosine
  warmup_steps: 0.03
  save_steps: 50
  dataloader_num_workers: 2
