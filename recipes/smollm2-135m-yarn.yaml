# Extends SmolLM2-135M from 8K to 32K positions with YaRN, on long documents. For another model, change the lengths.
# Hardware: two 24 GB GPUs, as predicted by
#   sp-train plan recipes/smollm2-135m-yarn.yaml --devices 2 --memory 24GB --model recipes/models/smollm2-135m.json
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
