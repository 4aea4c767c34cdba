# qwen3-vl-8b-video-128k.yaml on Ascend NPUs. It has not run on them.
# Hardware: one node of eight 64 GB NPUs, as predicted by
#   sp-train plan recipes/ascend-qwen3-vl-8b-video-128k.yaml --devices 8 --memory 64GB --kernel ascend --model recipes/models/qwen3-vl-8b.json
extends: qwen3-vl-8b-video-128k.yaml
output: outputs/ascend-qwen3-vl-8b-video-128k
deepspeed: ../configs/ascend-zero2.json
