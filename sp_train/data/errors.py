"""What can be wrong with a data set."""

from sp_train.errors import SequenceParallelError


class DataError(SequenceParallelError):
    """The data set or its options cannot be used. The message names the file, the row and the cause."""


class BadRow(Exception):
    """One row cannot be used. The message is the cause alone: whoever reads the rows adds the file and the row."""


class WrongTask(BadRow):
    """The row is sound, but meant for another kind of training. Skipping it is no fix, so it stops a run."""
