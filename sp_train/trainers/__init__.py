"""The Trainer, Accelerate, DeepSpeed, TRL and peft on groups of ranks, for users' own scripts."""
