# What scripts/quickstart.sh runs. Hardware: two CPU cores, or two GPUs.
model: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
size: 2
freeze_vision: true
data:
  max_frames: 10  # of a 12-second video. Each rank decodes and encodes half of them.
  group_by_prefix: 8  # a step takes all the questions about one video, and runs the video once
training:
  learning_rate: 1.0e-4
  activation_checkpointing: false  # these sequences fit without it
  save_strategy: "no"
evaluation:
  max_new_tokens: 12
