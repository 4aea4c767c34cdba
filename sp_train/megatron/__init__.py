"""Context parallelism for Megatron-Core models, on Megatron's own groups and without Transformer Engine."""

from sp_train.megatron.batch import split_batch, token_loss
from sp_train.megatron.spec import parallelize_spec

__all__ = ["parallelize_spec", "split_batch", "token_loss"]
