# Qwen3-30B-A3B on conversations of up to 128K tokens. Each node's eight GPUs divide a sequence, and the 128 experts.
# Hardware: two nodes of eight 80 GB GPUs, as predicted by
#   sp-train plan recipes/qwen3-30b-a3b-text-128k.yaml --devices 16 --memory 80GB --model recipes/models/qwen3-30b-a3b.json
model: Qwen/Qwen3-30B-A3B-Instruct-2507
output: outputs/qwen3-30b-a3b-text-128k
size: 8
ep_size: 8  # under FSDP2, in place of DeepSpeed
save_minutes: 30
data:
  train: data/chats.jsonl
  pack: 131072
training:
  gradient_accumulation_steps: 4
  learning_rate: 5.0e-6
  lr_scheduler_type: cosine
  warmup_steps: 0.03
  save_steps: 50
  dataloader_num_workers: 2
