# What scripts/quickstart.sh runs. Hardware: two CPU cores, or two GPUs.
model: HuggingFaceTB/SmolVLM-256M-Instruct
size: 2
freeze_vision: true
data:
  image_kwargs: {do_image_splitting: false}  # one tile for each photograph, not up to 17
training:
  learning_rate: 5.0e-5
  activation_checkpointing: false  # these sequences are short
  save_strategy: "no"
