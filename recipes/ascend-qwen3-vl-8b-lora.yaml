# qwen3-vl-8b-lora.yaml on Ascend NPUs. It has not run on them.
# Hardware: two 64 GB NPUs, as predicted by
#   sp-train plan recipes/ascend-qwen3-vl-8b-lora.yaml --devices 2 --memory 64GB --kernel ascend --model recipes/models/qwen3-vl-8b.json
extends: qwen3-vl-8b-lora.yaml
output: outputs/ascend-qwen3-vl-8b-lora
deepspeed: ../configs/ascend-zero2.json
