"""The check of a diffusers model on a shrunken copy."""
