# Qwen3.5-9B on videos of up to 128K tokens: 20 minutes at one frame a second.
# Install flash-linear-attention and causal-conv1d, or its delta nets run in plain PyTorch.
# On an H100 with Triton 3.4 to 3.7.0, flash-linear-attention also needs tilelang for its backward.
# Hardware: one node of eight 80 GB GPUs, as predicted by
#   sp-train plan recipes/models/qwen3.5-9b.json --tokens 128K --devices 8 --size 8 --memory 80GB --zero 2 --freeze-vision
extends: qwen3-vl-8b-video-128k.yaml
model: Qwen/Qwen3.5-9B
output: outputs/qwen3.5-9b-video-128k
