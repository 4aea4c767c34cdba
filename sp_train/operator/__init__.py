"""`sp_train.attention` and the split-and-gather plan: sequence parallelism for any PyTorch model."""
