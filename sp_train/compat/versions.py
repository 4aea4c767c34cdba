"""The newest release of each library that the tests have run on. pyproject.toml has the oldest."""

import functools
import logging
from types import ModuleType

import torch.distributed as dist
from packaging.version import Version

from sp_train.compat.imports import when_imported

logger = logging.getLogger("sp_train")

TESTED = {"transformers": "5.27", "accelerate": "1.16", "deepspeed": "0.20", "trl": "1.20", "peft": "0.22"}


def install() -> None:
    for library in TESTED:
        when_imported(library, _check)


def _check(module: ModuleType) -> None:
    if dist.get_rank() == 0 and module.__version__ != "unknown":  # as TRL says of a bare checkout
        _warn_once(module.__name__, module.__version__)


@functools.cache
def _warn_once(library: str, installed: str) -> None:
    if Version(installed).release[:2] > Version(TESTED[library]).release:
        logger.warning(
            f"sp_train is tested with {library} up to {TESTED[library]}, and this is {installed}. Compare a few steps "
            f'with a plain run, or install "{library}=={TESTED[library]}.*".'
        )
