"""Makes the `world_size` and `process_index` of one `TrainingArguments` count groups.

Logging and saving still go by rank, so that no file has two writers. The object keeps its class, and gains one integer,
so a saved `training_args.bin` opens without sp_train.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from transformers import Trainer, TrainingArguments

from sp_train.compat.patching import patch, replace, shadowed

_GROUP_SIZE = "_sp_train_group_size"
_TRAINER_METHODS_BY_RANK = (
    "is_world_process_zero",
    "hyperparameter_search",
    "_save_rng_state",
    "_load_rng_state",
    "_load_optimizer_and_scheduler",  # for one process it would load to the host, on every rank at once
)


def install() -> None:
    for name in ("world_size", "process_index"):
        _patch_property(name, lambda original, args: original(args) // group_size(args))
    for name in ("should_log", "should_save"):
        _patch_property(name, _arguments_by_rank)
    patch(TrainingArguments, "main_process_first", _main_process_first)
    for name in _TRAINER_METHODS_BY_RANK:
        patch(Trainer, name, _trainer_by_rank)


def group_size(args: TrainingArguments) -> int:
    """The ranks that these arguments count as one process."""
    return vars(args).get(_GROUP_SIZE, 1)


def set_group_size(args: TrainingArguments, size: int) -> None:
    vars(args)[_GROUP_SIZE] = size


def with_group_size(args: TrainingArguments, size: int) -> AbstractContextManager[None]:
    return shadowed(args, _GROUP_SIZE, size)


def _patch_property(name: str, around: Callable[..., Any]) -> None:
    original = getattr(TrainingArguments, name).fget
    replace(TrainingArguments, name, property(lambda args: around(original, args)))


def _arguments_by_rank(original: Callable[..., Any], args: TrainingArguments) -> Any:
    with with_group_size(args, 1):
        return original(args)


def _trainer_by_rank(original: Callable[..., Any], trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
    with with_group_size(trainer.args, 1):
        return original(trainer, *args, **kwargs)


@contextmanager
def _main_process_first(
    original: Callable[..., Any], args: TrainingArguments, *rest: Any, **kwargs: Any
) -> Iterator[None]:
    """With one group it would see one process, and let all ranks in at once."""
    with ExitStack() as stack:
        with with_group_size(args, 1):
            stack.enter_context(original(args, *rest, **kwargs))
        yield
