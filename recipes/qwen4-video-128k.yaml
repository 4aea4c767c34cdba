# Qwen4 on videos of up to 128K tokens: 20 minutes at one frame a second.
# Install flash-linear-attention and causal-conv1d, or its delta nets run in plain PyTorch.
# Hardware: one node of eight 80 GB GPUs, for the dense model of transformers' default configuration, as predicted by
#   sp-train plan recipes/models/qwen4.json --tokens 128K --devices 8 --size 8 --memory 80GB --zero 2 --freeze-vision
# For a checkpoint of another size, give `plan` its name.
extends: qwen3-vl-8b-video-128k.yaml
model: Qwen/Qwen4
output: outputs/qwen4-video-128k
