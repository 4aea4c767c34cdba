# gemma3-12b-documents.yaml on Ascend NPUs. It has not run on them.
# Hardware: one node of eight 64 GB NPUs, as predicted by
#   sp-train plan recipes/ascend-gemma3-12b-documents.yaml --devices 8 --memory 64GB --kernel ascend --model recipes/models/gemma-3-12b.json
extends: gemma3-12b-documents.yaml
output: outputs/ascend-gemma3-12b-documents
deepspeed: ../configs/ascend-zero3.json
