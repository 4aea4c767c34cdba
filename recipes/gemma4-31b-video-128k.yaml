# Gemma 4 31B on videos of up to 128K tokens: 25 minutes at one frame a second.
# With a Gemma 4 that has an audio tower, `use_audio_in_video: true` under `data:` adds the sound, at 25 tokens a second.
# Hardware: two nodes of eight 80 GB GPUs, as predicted by
#   sp-train plan recipes/gemma4-31b-video-128k.yaml --devices 16 --memory 80GB --model recipes/models/gemma-4-31b.json
model: google/gemma-4-31B-it
output: outputs/gemma4-31b-video-128k
size: 16
deepspeed: zero3
freeze_vision: true
save_minutes: 30
data:
  train: data/videos.jsonl
  max_length: 131072
  fps: 1
  # A video's budget: 1,500 frames x (at most 70 tokens, and about 9 for the time stamp and the marks) = 119K tokens.
  max_frames: 1500
  video_kwargs: {max_soft_tokens: 70}
training:
  gradient_accumulation_steps: 8
  learning_rate: 5.0e-6
  lr_scheduler_type: cosine
  warmup_steps: 0.03
  save_steps: 50
  dataloader_num_workers: 4  # and each rank decodes on as many threads
