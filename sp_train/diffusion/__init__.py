"""diffusers' transformers on a group of ranks. `tensor.py` has the idea, and `model.py` applies it to a model."""
