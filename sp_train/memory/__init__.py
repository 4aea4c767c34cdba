"""Ways to hold less: work by tiles of tokens, and recompute instead of keeping."""
