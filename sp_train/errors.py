"""The errors of sp_train. Each is raised on every rank of a group, never on one while the others wait."""


class SequenceParallelError(RuntimeError):
    """The group cannot behave like one device. The message names the cause and the fix."""


class UnsupportedModelError(SequenceParallelError):
    """The model has a layer or a mask that would give other results when sharded."""


class BatchMismatchError(SequenceParallelError):
    """The ranks of a group were handed different batches."""
