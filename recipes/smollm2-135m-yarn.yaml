# Extends SmolLM2-135M from 8K to 32K positions with YaRN, on long documents. For another model, change the lengths.
# Hardware: two 24 GB GPUs, as predicted by
#   sp-train plan recipes/models/smollm2-135m.json --tokens 32K --devices 2 --size 2 --memory 24GB --zero 2
model: HuggingFaceTB/SmolLM2-135M
output: outputs/smollm2-135m-yarn
size: 2
config_overrides:
  max_position_embeddings: 32768
  rope_parameters: {rope_type: yarn, factor: 4}  # the new length over the old
save_minutes: 30
data:
  train: data/books
  max_length: 32768
  too_long: split
training:
  gradient_accumulation_steps: 16
  learning_rate: 1.0e-4
  warmup_steps: 0.05
