"""What can be wrong with a data set."""

from sp_train.errors import SequenceParallelError


class DataError(SequenceParallelError):
    """The data set or its options cannot be used. The message names the file, the row and the cause."""


class BadRow(Exception):
    """One row cannot be used. The message is the cause alone: whoever reads the rows adds the file and the row."""


class AmbiguousRow(BadRow):
    """The row is sound, but needs another option. The rows like it do too, so --skip-bad-rows does not pass over it."""
