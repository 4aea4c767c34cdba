"""What the server that ranks fork from does once, so that no rank has to."""

import gc
import importlib

import deepspeed

FAMILIES = ["llama", "qwen2", "qwen3", "qwen3_vl", "qwen3_moe", "gemma3"]
MODULES = ["av", "datasets", "peft", "torchvision.transforms.v2", "transformers.trainer", "trl.trainer.dpo_trainer"]
MODULES += ["deepspeed.runtime.zero.muon.muon_optimizer"]  # every engine imports it, and it imports Inductor
MODULES += ["diffusers.models.transformers.transformer_wan"]
MODULES += ["sp_train.cli.finetune", "sp_train.finetune.run", "sp_train.verify.admission"]
MODULES += [f"transformers.models.{family}.modeling_{family}" for family in FAMILIES]

for name in MODULES:
    importlib.import_module(name)
len(deepspeed.ops.__compatible_ops__)  # it asks the CPU for its features, which takes a second
gc.freeze()  # or every collection would go through all that has been imported
