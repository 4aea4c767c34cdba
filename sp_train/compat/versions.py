"""The releases of each library that sp_train works with."""

import functools
import logging
import sys
from collections.abc import Iterable
from importlib import metadata
from types import ModuleType

import torch.distributed as dist
from packaging.version import InvalidVersion, Version

from sp_train.compat.imports import when_imported

logger = logging.getLogger("sp_train")

# As in pyproject.toml, which pip enforces only for the extras that were asked for.
OLDEST = {
    "torch": "2.11",
    "transformers": "5.27",
    "accelerate": "1.15",
    "deepspeed": "0.20",
    "diffusers": "0.43",
    "av": "17",
    "filelock": "4",
    "pillow": "11.3",
    "xxhash": "3",
}
TESTED = {"transformers": "5.27", "accelerate": "1.16", "deepspeed": "0.20", "trl": "1.21", "peft": "0.22"}


def too_old(libraries: Iterable[str] = OLDEST) -> str | None:
    """Says which of these are installed in a release that is too old, and which is needed. It imports none of them."""
    found = {name: release for name in libraries if (release := _release(name)) and release < Version(OLDEST[name])}
    if not found:
        return None
    needs = ", and ".join(
        f"{name} {OLDEST[name]} or newer, but {release} is installed" for name, release in found.items()
    )
    wanted = " ".join(f'"{name}>={OLDEST[name]}"' for name in found)
    return f"sp_train needs {needs}. Run: pip install --upgrade {wanted}"


def is_newer_than_tested(library: str) -> bool:
    release = _release(library)
    return release is not None and release.release[:2] > Version(TESTED[library]).release


def install() -> None:
    for library in TESTED:
        when_imported(library, _check)


def _release(library: str) -> Version | None:
    """Without a suffix such as ".dev0". None if it is absent, or is a bare checkout with no number."""
    try:
        number = getattr(sys.modules.get(library), "__version__", None) or metadata.version(library)
        return Version(Version(number).base_version)
    except (metadata.PackageNotFoundError, InvalidVersion):
        return None


def _check(module: ModuleType) -> None:
    if dist.get_rank() == 0 and is_newer_than_tested(module.__name__):
        _warn_once(module.__name__, module.__version__)


@functools.cache
def _warn_once(library: str, installed: str) -> None:
    logger.warning(
        f"sp_train is tested with {library} up to {TESTED[library]}, and this is {installed}. Compare a few steps "
        f'with a plain run, or install "{library}=={TESTED[library]}.*".'
    )
