"""The error of this package."""

from sp_train.errors import SequenceParallelError


class LoadError(SequenceParallelError):
    """The model, the adapter or the changes to them cannot be loaded as they are given."""
