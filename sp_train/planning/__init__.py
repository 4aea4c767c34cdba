"""Predictions from a model's config alone: memory, traffic and speed for each way to spread a sequence."""
