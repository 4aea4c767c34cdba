"""Supervised and preference fine-tuning: the `sp-train finetune` command, from the recipe to the saved model."""
