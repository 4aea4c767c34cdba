# Llama-3.1-8B on long text, packed into rows of 128K tokens. The model is gated: `hf auth login`.
# Hardware: one node of eight 80 GB GPUs, as predicted by
#   sp-train plan recipes/llama3.1-8b-text-128k.yaml --devices 8 --memory 80GB --model recipes/models/llama-3.1-8b.json
model: meta-llama/Llama-3.1-8B-Instruct
output: outputs/llama3.1-8b-text-128k
size: 8
deepspeed: zero2
save_minutes: 30
data:
  train: data/text.jsonl
  pack: 131072  # no document attends to another
  too_long: cut
training:
  gradient_accumulation_steps: 8
  learning_rate: 1.0e-5
  lr_scheduler_type: cosine
  warmup_steps: 0.03
  save_steps: 50
  dataloader_num_workers: 1
