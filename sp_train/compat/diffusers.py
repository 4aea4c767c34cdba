"""The private names of diffusers that sp_train relies on. It does not import the library."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from sp_train.compat.patching import shadowed

CHECKPOINT = "_gradient_checkpointing_func"
NATIVE_BACKENDS = ("native", "_native_cudnn", "_native_efficient", "_native_flash", "_native_math")


def is_diffusers_model(module: nn.Module) -> bool:
    return any(kind.__module__ == "diffusers.models.modeling_utils" for kind in type(module).__mro__)


def wrap_checkpoint(module: nn.Module, kind: type, wrap: Callable[[Any], Any]) -> None:
    """Wraps the function through which `module` checkpoints its blocks, unless it has none or that is a `kind`."""
    function = vars(module).get(CHECKPOINT)
    if function is not None and not isinstance(function, kind):
        vars(module)[CHECKPOINT] = wrap(function)


def has_own_parallelism(model: nn.Module) -> bool:
    """Whether `enable_parallelism` has been called on it."""
    return getattr(model, "_parallel_config", None) is not None


def foreign_backend(module: nn.Module) -> str | None:
    """The attention backend of a module's processor, if it does not end in `scaled_dot_product_attention`."""
    processor = getattr(module, "processor", None)
    code = getattr(type(processor).__call__, "__code__", None)
    if code is not None and ("flex" in code.co_consts or "FLEX" in code.co_names):  # some name it in their code
        return "flex"
    backend = getattr(processor, "_attention_backend", "native")
    if backend is None:
        backend, _ = sys.modules["diffusers.models.attention_dispatch"]._AttentionBackendRegistry.get_active_backend()
    name = getattr(backend, "value", backend)
    return None if name in NATIVE_BACKENDS else name


def mark_zero3_leaf(module: nn.Module) -> None:
    """As DeepSpeed's `set_z3_leaf_module`. An engine that is built later gathers the module's weights all at once."""
    vars(module)["_z3_leaf"] = True


def supports_checkpointing(model: nn.Module) -> bool:
    return bool(getattr(model, "_supports_gradient_checkpointing", False))


@contextmanager
def without_npu_operators() -> Iterator[None]:
    """Where torch-npu is installed, diffusers calls its operators even on CPU tensors. Inside, it does not."""
    with shadowed(sys.modules["diffusers.utils.import_utils"], "_torch_npu_available", False):
        yield
