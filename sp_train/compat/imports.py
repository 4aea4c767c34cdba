"""Patches a library whenever it is imported, before or after `enable`. A job that never imports it pays nothing."""

import fnmatch
import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

from sp_train.compat.patching import on_undo


def when_imported(pattern: str, callback: Callable[[ModuleType], None]) -> None:
    """Calls `callback` on each module whose name fits the glob `pattern`: those loaded, and those yet to be."""
    for name in fnmatch.filter(list(sys.modules), pattern):
        if module := sys.modules[name]:
            callback(module)
    finder = _Finder(pattern, callback)
    sys.meta_path.insert(0, finder)
    on_undo(partial(sys.meta_path.remove, finder))


class _Finder(MetaPathFinder):
    """Lets the finders after it find the module, and adds the callback to the end of its loading."""

    def __init__(self, pattern: str, callback: Callable[[ModuleType], None]) -> None:
        self.pattern, self.callback = pattern, callback

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not fnmatch.fnmatchcase(name, self.pattern):
            return None
        later = [finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            vars(spec.loader)["exec_module"] = partial(self._load, spec.loader.exec_module, name)
        return spec

    def _load(self, load: Callable[[ModuleType], None], name: str, module: ModuleType) -> None:
        load(module)
        if module.__name__ == name and self in sys.meta_path:  # a loader may serve other modules, and outlive `disable`
            self.callback(module)
