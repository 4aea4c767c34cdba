# gemma3-12b-documents.yaml on Ascend NPUs. It has not run on them.
# Hardware: one node of eight 64 GB NPUs, as predicted by
#   sp-train plan recipes/models/gemma-3-12b.json --tokens 128K --devices 8 --size 8 --memory 64GB --zero 3 --freeze-vision
extends: gemma3-12b-documents.yaml
output: outputs/ascend-gemma3-12b-documents
deepspeed: ../configs/ascend-zero3.json
