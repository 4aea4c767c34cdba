# qwen3-vl-8b-video-1m-one-node.yaml on Ascend NPUs. It has not run on them.
# Hardware: one node of eight 64 GB NPUs and 768 GB of host memory, as predicted by
#   sp-train plan recipes/ascend-qwen3-vl-8b-video-1m-one-node.yaml --devices 8 --memory 64GB --host-memory 768GB --kernel ascend --model recipes/models/qwen3-vl-8b.json
extends: qwen3-vl-8b-video-1m-one-node.yaml
output: outputs/ascend-qwen3-vl-8b-video-1m-one-node
deepspeed: ../configs/ascend-zero3.json
sp_train: {offload_activations: 28}
