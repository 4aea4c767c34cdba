# LoRA on GLM-4.5-Air (106B parameters), experts included, on conversations of up to 256K tokens.
# The eight GPUs divide each sequence, and the 128 experts of each layer.
# Hardware: one node of eight 80 GB GPUs and 512 GB of host memory, as predicted by
#   sp-train plan recipes/moe-glm4.5-air-lora-256k.yaml --devices 8 --memory 80GB --host-memory 512GB --model recipes/models/glm-4.5-air.json
model: zai-org/GLM-4.5-Air
output: outputs/moe-glm4.5-air-lora-256k
size: 8
ep_size: 8  # under FSDP2, in place of DeepSpeed
lora: {r: 16}
sp_train: {offload_activations: true}  # of all layers, which leaves room for unevenly loaded experts
config_overrides:  # the model is made for 128K positions
  max_position_embeddings: 262144
  rope_parameters: {rope_type: yarn, factor: 2}
save_minutes: 30
data:
  train: data/chats.jsonl
  pack: 262144
training:
  gradient_accumulation_steps: 2
  learning_rate: 1.0e-4
  lr_scheduler_type: cosine
  warmup_steps: 0.03
  save_steps: 50
  dataloader_num_workers: 2
