"""Hooks one diffusers model. A call then goes like this:

1. The ranks compare their inputs.
2. The model's own code embeds the whole video and the text. A time step for each token is split at once.
3. The first block's tokens are split. From then on `tensor.py` follows them, and attention is the operator's.
4. The tokens are gathered where the model folds them back into a video, or else in its output.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sp_train.comm.agreement import disagreement
from sp_train.comm.device import current_device
from sp_train.compat.diffusers import CHECKPOINT, foreign_backend, has_own_parallelism, mark_zero3_leaf, wrap_checkpoint
from sp_train.compat.patching import intercept
from sp_train.compat.subclass import map_instances
from sp_train.compat.zero import require_input_grad
from sp_train.diffusion import arithmetic, attention, shapes  # noqa: F401  (they register the rules)
from sp_train.diffusion.blocks import Arguments, BlockEntry, argument_names, find_blocks, replaced, run_block
from sp_train.diffusion.memory import BlockCheckpoint, by_tiles, is_feed_forward
from sp_train.diffusion.tensor import BLOCK, DiffusionSharding, ShardedTensor, split
from sp_train.errors import BatchMismatchError, UnsupportedModelError
from sp_train.memory.policy import layer_policies

SHARDING = "_sp_train_diffusion"
SEEDING = "torch.manual_seed(seed + torch.distributed.get_rank(sp_train.data_parallel_group()))"


def shard_transformer(model: nn.Module, sharding: DiffusionSharding) -> None:
    blocks = list(dict.fromkeys(find_blocks(model)))
    if not blocks:
        raise UnsupportedModelError(f"{type(model).__name__} has no list of transformer blocks to divide tokens in.")
    for module, policy in zip(blocks, layer_policies(sharding.settings, ["full_attention"] * len(blocks)), strict=True):
        block = vars(module)[BLOCK] = BlockEntry(sharding, policy, argument_names(module))
        module.register_forward_pre_hook(block, with_kwargs=True, prepend=True)
        intercept(module, run_block)
        for part in filter(is_feed_forward, module.modules()):
            if "forward" not in vars(part):
                mark_zero3_leaf(part)
                part.register_forward_pre_hook(require_input_grad, with_kwargs=True, prepend=True)
                intercept(part, by_tiles)
    calls = _Calls(sharding, argument_names(model))
    vars(model)[SHARDING] = sharding
    intercept(model, _eagerly)
    model.register_forward_pre_hook(calls.begin, with_kwargs=True)
    model.register_forward_hook(calls.end, prepend=True)


@torch.compiler.disable
def _eagerly(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The compiler cannot trace a tensor whose shape is not that of its memory."""
    return forward(*args, **kwargs)


def refuse_other_attention(model: nn.Module) -> None:
    if has_own_parallelism(model):
        raise UnsupportedModelError(
            "enable_parallelism() would divide the tokens a second time. Leave it out: sp_train takes its place."
        )
    for name, module in model.named_modules():
        if backend := foreign_backend(module):
            remedy = "Call set_attention_backend('native'), and sp_train picks the fastest kernel by itself."
            raise UnsupportedModelError(
                f"{name} ({type(module).__name__}) uses the attention backend {backend!r}, which cannot be sharded. "
                + ("FlexAttention's masks are not supported." if backend == "flex" else remedy)
            )


@dataclass
class _Calls:
    """The model's two hooks."""

    sharding: DiffusionSharding
    names: list[str]  # of the model's arguments
    random_state: Tensor | None = None  # at the start of the call that is running

    @torch.compiler.disable
    def begin(self, model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Arguments:
        refuse_other_attention(model)
        inputs = dict(zip(self.names, args, strict=False), **kwargs)
        if difference := disagreement(inputs, self.sharding.group):
            raise BatchMismatchError(
                f"Every rank of a group must hand {type(model).__name__} the same inputs, but {difference}. Draw noise "
                "and time steps by group, and not by rank. Give a pipeline "
                f"generator=torch.Generator().manual_seed(0), and begin training with {SEEDING}."
            )
        self.random_state = _random_state(model)
        for module in model.modules():  # checkpointing may have been switched on since the last call
            wrap_checkpoint(module, BlockCheckpoint, BlockCheckpoint)
        if not _has_a_step_for_each_token(inputs.get("timestep"), inputs.get("hidden_states")):
            return args, kwargs
        return replaced(self.names, args, kwargs, {"timestep": split(inputs["timestep"], 1, self.sharding)})

    @torch.compiler.disable
    def end(self, model: nn.Module, args: tuple, output: Any) -> Any:
        for module in model.modules():
            if isinstance(checkpoint := vars(module).get(CHECKPOINT), BlockCheckpoint):
                checkpoint.stores = None
        before, after = self.random_state, _random_state(model)
        has_drawn = before is not None and after is not None and not torch.equal(before, after)
        if has_drawn and disagreement({"random state": before}, self.sharding.group):
            raise BatchMismatchError(
                f"{type(model).__name__} draws random numbers, as dropout does, but the ranks of this group are seeded "
                f"differently, so each would see another text. Begin training with {SEEDING}."
            )
        return map_instances(ShardedTensor, ShardedTensor.whole, output)


def _has_a_step_for_each_token(steps: object, latents: object) -> bool:
    """Their embedding is six times as large as the states. A step for each frame is small, and stays whole."""
    if not (isinstance(steps, Tensor) and isinstance(latents, Tensor) and steps.ndim == 2 and steps.shape[1] > 1):
        return False
    return steps.shape[1] == latents.shape[1] if latents.ndim == 3 else steps.shape[1] > max(latents.shape[1:3])


def _random_state(model: nn.Module) -> Tensor | None:
    """Of the generator that the model's dropout draws from, while it trains."""
    if not model.training:
        return None
    device = current_device()
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
