"""Whose code a function, a hook or a class is."""

import inspect
from typing import Any

from sp_train.compat.patching import layers_of

# Their hooks and wrappers manage weights, gradients or precision, and expect one rank's share.
ENGINES = frozenset({"accelerate", "deepspeed", "sp_train", "torch"})
# Their layers and kernels treat each token alone, or mix tokens in ways that sp_train shards or refuses.
LIBRARIES = frozenset(
    """bitsandbytes causal_conv1d einops fla flash_attn kernels liger_kernel mamba_ssm peft timm torchvision
    transformers trl""".split()  # noqa: SIM905
)
_PYTHON = frozenset({"abc", "builtins", "collections", "contextlib", "copy", "functools", "itertools", "typing"})
_KNOWN = ENGINES | LIBRARIES | _PYTHON


def packages_of(code: Any) -> set[str]:
    """Of a class, or of a function and its decorators."""
    return set(map(_package, layers_of(code)))


def is_foreign(code: Any) -> bool:
    """Whether any of it is a user's, or comes from a library that sp_train does not know."""
    return not packages_of(code) <= _KNOWN


def _package(part: Any) -> str:
    if not inspect.isfunction(part):
        return (part if isinstance(part, type) else type(part)).__module__.partition(".")[0]
    if "/build/torch" in part.__code__.co_filename:  # a kernel from the hub is imported under a made-up name
        return "kernels"
    return part.__globals__.get("__name__", "").partition(".")[0]  # `functools.wraps` overwrites `__module__`
