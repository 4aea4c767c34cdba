# qwen3-vl-8b-lora.yaml on Ascend NPUs. It has not run on them.
# Hardware: two 64 GB NPUs, as predicted by
#   sp-train plan recipes/models/qwen3-vl-8b.json --tokens 64K --devices 2 --size 2 --memory 64GB --zero 2 --freeze-vision --lora-rank 32
extends: qwen3-vl-8b-lora.yaml
output: outputs/ascend-qwen3-vl-8b-lora
deepspeed: ../configs/ascend-zero2.json
