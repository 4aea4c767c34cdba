"""`model.generate` with a cache that stays sharded. The loop, the processors and the criteria are transformers' own."""
