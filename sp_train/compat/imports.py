"""Patches a library whenever it is imported, before or after `enable`. A job that never imports it pays nothing."""

import importlib.util
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import wrapt

from sp_train.compat.patching import on_undo


def when_imported(name: str, callback: Callable[[ModuleType], None]) -> None:
    """Calls `callback` on the module, now if it is loaded. "package.*" names all the modules inside a package."""
    callbacks = [callback]
    on_undo(callbacks.clear)  # wrapt takes no hook back
    for module in _modules_in(name.removesuffix(".*")) if name.endswith(".*") else [name]:
        wrapt.register_post_import_hook(lambda loaded: [call(loaded) for call in callbacks], module)


def _modules_in(package: str) -> list[str]:
    """By their files, since `pkgutil` would import the packages."""
    folders = map(Path, getattr(importlib.util.find_spec(package), "submodule_search_locations", ()))
    files = [file.relative_to(folder).with_suffix("") for folder in folders for file in folder.rglob("*.py")]
    return [".".join([package, *file.parts]) for file in files if file.name != "__init__"]
