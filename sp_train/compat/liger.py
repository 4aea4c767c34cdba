"""Liger's norms, rotary function and MLPs treat each token alone, and are kept. Its fused loss gives way to ours."""

import fnmatch
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from sp_train.compat.origins import packages_of
from sp_train.compat.patching import instance_patches, shadowed


def without_fused_loss(model: nn.Module, inputs: dict[str, Any]) -> dict[str, Any]:
    """The arguments under which Liger's forward calls the output layer and `loss_function`, as the model's own does.

    Its fused loss calls neither, and knows nothing of shards or of packed documents.
    """
    forwards = *instance_patches(model), type(model).forward
    others = {name: value for name, value in inputs.items() if name != "skip_logits"}  # which the Trainer passes
    return others | {"skip_logits": False} if any(map(_is_ligers, forwards)) else others


@contextmanager
def without_liger() -> Iterator[None]:
    """Inside, the modelling files have their own classes and functions again, which unlike Liger's run on a CPU.

    Liger keeps no originals, so each file that it has patched is run once more to get them.
    """
    files = [sys.modules[name] for name in fnmatch.filter(list(sys.modules), "transformers.models.*.modeling_*")]
    with ExitStack() as stack:
        if _is_ligers(nn.functional.cross_entropy):
            stack.enter_context(shadowed(nn.functional, "cross_entropy", _torchs_cross_entropy))
        if _is_ligers(nn.LayerNorm):
            stack.enter_context(shadowed(nn, "LayerNorm", nn.modules.normalization.LayerNorm))
        for file in files if "liger_kernel" in sys.modules else ():
            members: dict[str, Any] = {name: member for name, member in vars(file).items() if callable(member)}
            replaced = [name for name, member in members.items() if _is_ligers(member)]
            classes = {name: vars(member) for name, member in members.items() if isinstance(member, type)}
            patched = [name for name, methods in classes.items() if _is_ligers(methods.get("forward"))]
            if not replaced and not patched:
                continue
            original = importlib.util.module_from_spec(file.__spec__)  # type: ignore[arg-type]
            file.__loader__.exec_module(original)  # type: ignore[union-attr]
            for name in set(replaced) & vars(original).keys():
                stack.enter_context(shadowed(file, name, vars(original)[name]))
            for name in set(patched) - set(replaced):
                stack.callback(setattr, members[name], "forward", members[name].forward)
                members[name].forward = vars(original)[name].forward
        yield


def _torchs_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    kind = ("none", "mean", "sum").index(reduction)
    return torch.ops.aten.cross_entropy_loss(input, target, weight, kind, ignore_index, label_smoothing)


def _is_ligers(code: object) -> bool:
    return "liger_kernel" in packages_of(code)
