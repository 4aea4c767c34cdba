"""The losses of a sharded model, computed with no whole logits."""
