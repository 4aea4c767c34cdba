# qwen3-vl-8b-video-1m.yaml on one node in place of four. Layers run by tiles, and most wait in host memory.
# Hardware: one node of eight 80 GB GPUs and 512 GB of host memory, as predicted by
#   sp-train plan recipes/qwen3-vl-8b-video-1m-one-node.yaml --devices 8 --memory 80GB --host-memory 512GB --model recipes/models/qwen3-vl-8b.json
extends: qwen3-vl-8b-video-1m.yaml
output: outputs/qwen3-vl-8b-video-1m-one-node
size: 8
deepspeed: zero3
sp_train: {tiled_layers: true, offload_activations: 21}  # of the 36 layers
