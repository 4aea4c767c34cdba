# qwen3-vl-8b-video-1m.yaml on Ascend NPUs. It has not run on them.
# Hardware: four nodes of eight 64 GB NPUs, as predicted by
#   sp-train plan recipes/ascend-qwen3-vl-8b-video-1m.yaml --devices 32 --memory 64GB --kernel ascend --model recipes/models/qwen3-vl-8b.json
extends: qwen3-vl-8b-video-1m.yaml
output: outputs/ascend-qwen3-vl-8b-video-1m
deepspeed: ../configs/ascend-zero2.json
sp_train: {tiled_layers: false}  # whole layers fit, and are predicted to be faster
