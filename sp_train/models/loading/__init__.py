"""Reads a model, an adapter or a checkpoint from its files, for the commands that train, evaluate, plan and merge."""
