"""Hugging Face models and the Trainer, sharded by hooks: no modelling code is copied."""
