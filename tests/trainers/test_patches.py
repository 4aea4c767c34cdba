"""What `enable` changes in other libraries: that it is all undone, and that the names it leans on still exist."""

import copy
import functools
import importlib
import inspect
import logging
import sys
import tomllib
from itertools import chain
from pathlib import Path
from unittest import TestCase, mock

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from transformers import AttentionInterface, Trainer

import sp_train
from sp_train.compat import versions
from sp_train.compat.imports import when_imported
from sp_train.compat.patching import instance_patches, intercept, outer_patches, reclaim, require_names, undo_patches
from sp_train.trainers.accelerate import GroupAccelerator
from sp_train.trainers.trainer import GroupTrainer
from tests.support.training import fresh_engines


def library_state():
    """Every function, class and property of the libraries' loaded modules and of their classes."""
    state = {"sys.meta_path": list(sys.meta_path), "sp_auto": "sp_auto" in AttentionInterface()}
    for path, module in list(sys.modules.items()):
        if path.partition(".")[0] in versions.TESTED and module is not None:
            classes = [each for each in vars(module).values() if isinstance(each, type) and each.__module__ == path]
            for owner in (module, *classes):
                for name, member in vars(owner).items():
                    if inspect.isfunction(member) or type(member) in (property, classmethod):
                        state[path, owner.__name__, name] = member
    return state


def on_and_off():
    importlib.import_module("trl.trainer.grpo_trainer")
    sp_train.enable()  # which loads all that it patches
    sp_train.disable()
    before = library_state()
    for _ in range(2):
        sp_train.enable()
    during = library_state()
    sp_train.disable()
    assert library_state() == before
    patched = {key[0].partition(".")[0] for key in before if isinstance(key, tuple) and during[key] is not before[key]}
    assert patched == set(versions.TESTED)


def test_disable_undoes_every_patch(ranks):
    ranks(1, on_and_off)


def overrides():
    """An override of a method that its library has renamed would silently do nothing."""
    from trl import DistillationTrainer, GRPOTrainer, RLOOTrainer

    from sp_train.trainers.trl_rollouts import RolloutTrainer

    pairs = [(GroupTrainer, Trainer), (GroupAccelerator, Accelerator)]
    for mixin, base in pairs + [(RolloutTrainer, base) for base in (DistillationTrainer, GRPOTrainer, RLOOTrainer)]:
        ours = [name for name, member in vars(mixin).items() if inspect.isroutine(member) or type(member) is property]
        assert [name for name in ours if not hasattr(base, name) and not name.startswith("sp_")] == []

    # Accelerate's marks are read with a default, so it must be seen to make them.
    fresh_engines()
    accelerator = Accelerator(cpu=True, mixed_precision="bf16")
    model, loader = accelerator.prepare(torch.nn.Linear(1, 1), torch.utils.data.DataLoader([0]))
    assert model._is_accelerate_prepared and loader._is_accelerate_prepared and accelerator._dataloaders == [loader]
    assert "_original_forward" in vars(accelerator.unwrap_model(model))
    fresh_engines()


def test_each_private_name_is_still_in_its_library(ranks):
    ranks(1, overrides)


def test_writing_a_private_name_that_has_moved_is_an_error():
    with pytest.raises(AttributeError, match="Linear has no _moved in this release of torch"):
        require_names(torch.nn.Linear(1, 1), "weight", "_moved")


def tagged(tag, module, inner, text):
    return f"{tag}({inner(text)})"


def test_an_intercepted_forward_keeps_others_patches_and_runs_once_whatever_is_assigned():
    module = torch.nn.Identity()
    module.forward = earlier = lambda text: f"earlier({text})"
    for tag in ("stale", "ours"):
        intercept(module, functools.partial(tagged, tag))
    ours = module.forward
    assert module("x") == copy.deepcopy(module)("x") == "ours(earlier(x))" and instance_patches(module) == [earlier]

    def around(text):
        return f"around({ours(text)})"

    for assigned, wanted in (
        (around, "ours(around(earlier(x)))"),
        (ours, "ours(earlier(x))"),
        (functools.wraps(ours)(lambda text: around(text)), "around(ours(earlier(x)))"),
        (lambda text: f"instead({text})", "ours(instead(x))"),
    ):
        module.forward = assigned
        reclaim(module)
        assert module("x") == wanted and bool(outer_patches(module)) == wanted.startswith("around")
    del module.forward
    reclaim(module)
    assert module("x") == "ours(x)" and not instance_patches(module)


def test_a_module_is_patched_when_it_is_imported_and_not_after_disable(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    names = [f"library.{moment}" for moment in ("before", "during", "after")]
    (tmp_path / "library").mkdir()
    for name in (*names, "library.__init__"):
        (tmp_path / f"{name.replace('.', '/')}.py").write_text("loaded = __name__")
    seen = []
    with mock.patch.dict(sys.modules):
        importlib.import_module(names[0])
        when_imported("library.*", lambda module: seen.append(module.loaded))
        importlib.import_module(names[1])
        undo_patches()
        importlib.import_module(names[2])
    assert seen == names[:2]


def older_transformers():
    import transformers

    older = mock.patch.object(transformers, "__version__", "5.10.2" if dist.get_rank() else transformers.__version__)
    with older, pytest.raises(sp_train.SequenceParallelError, match=r'rank 1.*5\.10\.2 is.*"transformers>=5\.27"'):
        sp_train.enable()


def test_a_release_that_is_too_old_is_named_with_the_one_that_is_needed(ranks):
    ranks(2, older_transformers)
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    required = {*project["dependencies"], *chain(*project["optional-dependencies"].values())}
    assert {f"{name}>={release}" for name, release in versions.OLDEST.items()} <= required
    assert versions.too_old() is None


def newer_peft():
    import peft

    with mock.patch.object(peft, "__version__", "99.1.0"), TestCase().assertLogs("sp_train", logging.WARNING) as logs:
        sp_train.enable()
        sp_train.enable()
    return [line for line in logs.output if "peft" in line]


def test_an_untested_newer_release_is_warned_of_once(ranks):
    ((line,),) = ranks(1, newer_peft)
    assert f"peft up to {versions.TESTED['peft']}, and this is 99.1.0" in line
