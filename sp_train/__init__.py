"""Sequence parallelism: a group of ranks behaves like one big device, exactly, or says why it can't."""

from sp_train.errors import BatchMismatchError, SequenceParallelError, UnsupportedModelError
from sp_train.runtime import disable, enable

__all__ = ["BatchMismatchError", "SequenceParallelError", "UnsupportedModelError", "disable", "enable"]
