# llama3.1-8b-text-128k.yaml on Ascend NPUs. It has not run on them.
# Hardware: one node of eight 64 GB NPUs, as predicted by
#   sp-train plan recipes/ascend-llama3.1-8b-text-128k.yaml --devices 8 --memory 64GB --kernel ascend --model recipes/models/llama-3.1-8b.json
extends: llama3.1-8b-text-128k.yaml
output: outputs/ascend-llama3.1-8b-text-128k
deepspeed: ../configs/ascend-zero2.json
