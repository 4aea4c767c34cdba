# Qwen3-VL-8B on videos of up to 1M tokens: 160 minutes at one frame a second.
# Hardware: four nodes of eight 80 GB GPUs, as predicted by
#   sp-train plan recipes/models/qwen3-vl-8b.json --tokens 1M --devices 32 --size 32 --memory 80GB --zero 2 --freeze-vision
extends: qwen3-vl-8b-video-128k.yaml
output: outputs/qwen3-vl-8b-video-1m
size: 32
sp_train: {timeout: 7200}  # one rank decodes each video while the others wait
data:
  max_length: 1048576
  max_frames: 9600
  video_kwargs: {size: {longest_edge: 1926758400}}
training:
  gradient_accumulation_steps: 2
  save_steps: 10
  dataloader_num_workers: 1
  dataloader_prefetch_factor: 1  # one sample's pixels take 23 GB of host memory
  dataloader_pin_memory: false
