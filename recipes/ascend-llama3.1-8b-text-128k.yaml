# llama3.1-8b-text-128k.yaml on Ascend NPUs. It has not run on them.
# Hardware: one node of eight 64 GB NPUs, as predicted by
#   sp-train plan recipes/models/llama-3.1-8b.json --tokens 128K --devices 8 --size 8 --memory 64GB --zero 2
extends: llama3.1-8b-text-128k.yaml
output: outputs/ascend-llama3.1-8b-text-128k
deepspeed: ../configs/ascend-zero2.json
