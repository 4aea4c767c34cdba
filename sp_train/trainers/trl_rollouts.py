"""TRL's online trainers on groups: how many rollouts make a batch, and the user's functions, which run once a group.

Every rank of a group runs TRL's own code on the same prompts, and samples them together through the sharded `generate`.
A vLLM server is asked by the job's first rank, for the prompts that it has gathered from each group.
"""

import asyncio
import functools
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import fields
from typing import Any

import torch.distributed as dist
from torch import nn

from sp_train.comm.broadcast import HostBroadcast
from sp_train.comm.failures import on_every_rank
from sp_train.comm.groups import current_group
from sp_train.compat.patching import patch, require_names, shadowed
from sp_train.errors import SequenceParallelError
from sp_train.trainers.loader import HostRandomState
from sp_train.trainers.trainer import GroupTrainer, mix_in
from sp_train.trainers.training_args import group_size, with_group_size

# On a config: (the `generation_batch_size` that its author gave, the processes that the fields were worked out for).
_COUNTED = "_sp_train_generation_batch"


def patch_config(config_class: type) -> None:
    if "__post_init__" in vars(config_class) and "steps_per_generation" in [f.name for f in fields(config_class)]:
        patch(config_class, "__post_init__", _config_post_init)


def _config_post_init(original: Callable[[Any], None], args: Any) -> None:
    """It works out one of two fields from the other and the processes, before the model is known. Notes which."""
    given = args.generation_batch_size
    suits_ranks = given is None or given % (args.per_device_train_batch_size * dist.get_world_size()) == 0
    with with_group_size(args, 1 if suits_ranks else current_group().size):
        original(args)
        vars(args)[_COUNTED] = given, args.world_size


def recount_generation_batch(args: Any) -> None:
    """Works out `generation_batch_size` or `steps_per_generation` again, now that `world_size` is settled."""
    if _COUNTED not in vars(args):
        if hasattr(args, "steps_per_generation") and group_size(args) > 1:
            raise SequenceParallelError(
                f"This {type(args).__name__} was made before sp_train.enable, so its generation_batch_size counts "
                "ranks and not groups. Call sp_train.enable first."
            )
        return
    given, processes = vars(args)[_COUNTED]
    if processes == args.world_size:
        return
    rows = args.per_device_train_batch_size * args.world_size
    total = rows * args.steps_per_generation if given is None else given
    factors = f"{args.world_size} group(s) of {group_size(args)} rank(s) x per_device"
    if total % rows or total % args.num_generations:
        raise SequenceParallelError(
            f"generation_batch_size is {total}, which must be a multiple of num_generations={args.num_generations} and "
            f"of {factors}_train_batch_size = {rows}. Change it, or per_device_train_batch_size."
        )
    eval_rows = args.per_device_eval_batch_size * args.world_size
    eval_generations = args.num_generations_eval or args.num_generations
    if args.eval_strategy != "no" and eval_rows % eval_generations:
        raise SequenceParallelError(
            f"{factors}_eval_batch_size is {eval_rows}, which must be a multiple of the {eval_generations} generations "
            "of a prompt. Change it, or num_generations_eval."
        )
    args.generation_batch_size, args.steps_per_generation = total, total // rows
    vars(args)[_COUNTED] = given, args.world_size


def adapt(trainer: Any) -> None:
    """Called on any TRL trainer that counts groups, before it connects to a server."""
    args = trainer.args
    if not hasattr(args, "num_generations") or trainer.sp_sharding.group.size == 1:
        return
    if hasattr(args, "max_tool_calling_iterations"):  # GRPO has tools, and RLOO has none
        require_names(trainer, "environment_factories", "_standalone_tools", "rollout_func")
    if args.use_vllm and args.vllm_mode != "server":
        raise SequenceParallelError(
            f"vllm_mode={args.vllm_mode!r} starts an engine on each rank, and the ranks of a group must share their "
            'rollouts. Use vllm_mode="server", or use_vllm=False for the sharded generate.'
        )
    if getattr(args, "use_transformers_continuous_batching", False):
        raise SequenceParallelError(
            "use_transformers_continuous_batching needs a paged cache, not a sharded one. Unset it."
        )
    if getattr(trainer, "environment_factories", None):
        raise SequenceParallelError(
            "environment_factory would give each rank of a group environments of its own. Pass their methods as tools."
        )
    mix_in(trainer, RolloutTrainer)


class RolloutTrainer(GroupTrainer):
    def _generate_and_score_completions(self, *args: Any, **kwargs: Any) -> Any:
        require_names(self, "reward_funcs", "_pending_extra_logs", "_pending_metrics")
        broadcast = self.accelerator.sp_broadcast
        first_rank = _FirstRank(self)
        with self.sp_counting_groups(), ExitStack() as stack:
            for name, wrap in (("reward_funcs", first_rank.reward_function), ("_standalone_tools", first_rank.tool)):
                if functions := getattr(self, name, None):
                    wrapped = [each if isinstance(each, nn.Module) else wrap(each) for each in functions]
                    stack.enter_context(shadowed(self, name, wrapped))
            if rollout := getattr(self, "rollout_func", None):  # it may call the model, so every rank runs it
                stack.enter_context(shadowed(self, "rollout_func", lambda *inputs: broadcast(rollout(*inputs))))
            batch = super()._generate_and_score_completions(*args, **kwargs)
        # Those functions may have drawn random numbers, and TRL shuffles the batch next.
        broadcast(HostRandomState()).restore()
        return batch


class _FirstRank:
    """Wraps functions so that only the group's first rank runs them, and every rank gets what they return or raise."""

    def __init__(self, trainer: RolloutTrainer) -> None:
        self._trainer = trainer
        self._broadcast: HostBroadcast = trainer.accelerator.sp_broadcast
        self._is_first = self._broadcast.group.rank == 0
        self._turn = asyncio.Lock()  # async functions run at once, but share their results in the order of the calls

    def reward_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return self._wrap(function, self._share_rewards)

    def tool(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return self._wrap(function, self._share_tool_result)

    def _wrap(self, function: Callable[..., Any], share: Callable[[Callable[[], Any]], Any]) -> Callable[..., Any]:
        from trl.trainer.utils import is_async_callable

        def call(**inputs: Any) -> Any:
            return share(lambda: function(**inputs))

        async def run(inputs: dict[str, Any]) -> Any:
            return await function(**inputs) if self._is_first else None

        async def call_async(**inputs: Any) -> Any:
            task = asyncio.create_task(run(inputs))
            async with self._turn:
                await asyncio.wait([task])
                return share(task.result)

        return functools.wraps(function, updated=())(call_async if is_async_callable(function) else call)

    def _share(self, work: Callable[[], Any]) -> Any:
        return on_every_rank(work if self._is_first else lambda: None, self._broadcast.handle)[0]

    def _share_rewards(self, rewards: Callable[[], Any]) -> list[float | None]:
        """With them goes what the function has handed to `log_extra` and `log_metric`."""
        trainer = self._trainer

        def outcome() -> tuple:
            values = [None if reward is None else float(reward) for reward in rewards()]
            return values, trainer._pending_extra_logs, trainer._pending_metrics

        values, trainer._pending_extra_logs, trainer._pending_metrics = self._share(outcome)
        return values

    def _share_tool_result(self, result: Callable[[], Any]) -> Any:
        """The model is shown the text of a tool's error, so it must be the very text of a plain run."""

        def outcome() -> tuple[Any, str | None]:
            try:
                return result(), None
            except Exception as error:
                return None, str(error)

        value, message = self._share(outcome)
        if message is not None:
            raise RuntimeError(message)
        return value
