"""Rules of the source that import-linter cannot check."""

import ast
from collections import Counter
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "sp_train"
TREES = {path.relative_to(PACKAGE): ast.parse(path.read_text(encoding="utf-8")) for path in PACKAGE.rglob("*.py")}
ADAPT_LIBRARIES = (
    "compat/",
    "kernels/",
    "trainers/",
    "finetune/engine.py",
    "finetune/fsdp.py",
    "finetune/trainer.py",
    "planning/meters.py",
    "planning/rehearsal/",
)
PUBLIC_IN_PYTHON = {
    "_replace",
    "_asdict",
    "_make",
    "_fields",
    "_exit",
    "_getframe",
    "_current_frames",
}  # documented, despite the underscore


def is_private(name):
    return name.startswith("_") and not name.startswith(("__", "_sp_train")) and name not in {"_", *PUBLIC_IN_PYTHON}


def defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


def reached_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for dotted in (getattr(node, "module", None) or "", *(alias.name for alias in node.names)):
                yield from dotted.split(".")
        elif isinstance(node, ast.Call) and len(node.args) > 1 and isinstance(node.args[1], ast.Constant):
            yield str(node.args[1].value)  # as in getattr(module, "_name")


def test_other_libraries_private_names_stay_in_the_files_that_adapt_them():
    found = {
        str(path): sorted(names)
        for path, tree in TREES.items()
        if not str(path).startswith(ADAPT_LIBRARIES)
        and (names := set(filter(is_private, reached_in(tree))).difference(defined_in(tree)))
    }
    assert found == {}


def test_a_class_name_has_one_meaning():
    names = Counter(node.name for tree in TREES.values() for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1 and not is_private(name)] == []
