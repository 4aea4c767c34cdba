# Gemma3-12B on documents of up to 480 pages, one image a page, 256 tokens each. The model is gated: `hf auth login`.
# Hardware: one node of eight 80 GB GPUs, as predicted by
#   sp-train plan recipes/gemma3-12b-documents.yaml --devices 8 --memory 80GB --model recipes/models/gemma-3-12b.json
model: google/gemma-3-12b-it
output: outputs/gemma3-12b-documents
size: 8
deepspeed: zero3
freeze_vision: true
save_minutes: 30
data:
  train: data/documents.jsonl
  max_length: 131072
training:
  gradient_accumulation_steps: 8
  learning_rate: 5.0e-6
  lr_scheduler_type: cosine
  warmup_steps: 0.03
  save_steps: 50
  dataloader_num_workers: 2
