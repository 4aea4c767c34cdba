"""Makes one Accelerator see each group as one process. Other Accelerators are left alone."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator, PartialState
from accelerate.data_loader import prepare_data_loader
from accelerate.utils import DynamoBackend, operations, recursively_apply
from torch import Tensor, nn
from torch.utils.data import IterableDataset

from sp_train.comm.broadcast import HostBroadcast
from sp_train.comm.groups import Group
from sp_train.compat.patching import patch, shadowed
from sp_train.errors import SequenceParallelError
from sp_train.trainers.loader import SharedLoader, Sharing
from sp_train.trainers.pixels import Splitter

_counted: ContextVar[Group | None] = ContextVar("sp_train_counted_group", default=None)


def install() -> None:
    # Under `accelerate.utils.gather`, `gather_object` and `reduce`, which TRL and users import by name.
    patch(operations, "_gpu_gather", _gather_tensors)
    patch(operations, "_gpu_gather_object", _gather_objects)
    patch(operations, "recursively_apply", _apply)
    for name in ("gather", "gather_for_metrics", "pad_across_processes", "reduce"):
        patch(Accelerator, name, _by_own_count)
    for module in ("accelerate.accelerator", "transformers.trainer"):
        for name in ("save_fsdp_model", "save_fsdp_optimizer", "load_fsdp_model", "load_fsdp_optimizer"):
            patch(importlib.import_module(module), name, _by_rank)


@contextmanager
def counting_groups(group: Group | None) -> Iterator[None]:
    """Inside, Accelerate's gathers and sums take one value from each group. With None, they take one from each rank."""
    token = _counted.set(group)
    try:
        yield
    finally:
        _counted.reset(token)


def _by_own_count(original: Callable[..., Any], accelerator: Accelerator, *args: Any, **kwargs: Any) -> Any:
    with counting_groups(accelerator.sp_broadcast.group if isinstance(accelerator, GroupAccelerator) else None):
        return original(accelerator, *args, **kwargs)


def _by_rank(original: Callable[..., Any], plugin: Any, accelerator: Accelerator, *args: Any, **kwargs: Any) -> Any:
    """FSDP's files are named and written by `process_index`, which every rank of a group shares."""
    with shadowed(accelerator, "sp_counts_ranks", True):
        return original(plugin, accelerator, *args, **kwargs)


def _gather_tensors(original: Callable[[Any], Any], tensors: Any) -> Any:
    if (group := _counted.get()) is None:
        return original(tensors)

    def gather(tensor: Tensor) -> Tensor:
        own = torch.atleast_1d(tensor)
        if group.count == 1:  # it may be whole logits, which are too large to copy
            return own
        gathered = own.new_empty(group.count, *own.shape)
        dist.all_gather(list(gathered), own.detach().contiguous(), group.across)
        return gathered.flatten(0, 1)

    return recursively_apply(gather, tensors, error_on_other_type=True)


def _gather_objects(original: Callable[[Any], list[Any]], objects: Any) -> list[Any]:
    if (group := _counted.get()) is None:
        return original(objects)
    gathered = [objects] * group.count
    dist.all_gather_object(gathered, objects, group.across)
    return [item for items in gathered for item in items]


def _apply(original: Callable[..., Any], function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`reduce` calls nothing else that can be patched. It comes here again for each tensor of a nested value.

    A sum over the ranks has each group's value `size` times.
    """
    result = original(function, *args, **kwargs)
    group, is_leaf = _counted.get(), isinstance(result, Tensor)
    if group is None or not is_leaf or kwargs.get("reduction") != "sum":
        return result
    return result / group.size if result.is_floating_point() else result // group.size


class GroupAccelerator(Accelerator):
    """A process, here, is a group: data is sharded over groups, and gathering takes one copy from each."""

    sp_broadcast: HostBroadcast
    sp_host_keys: tuple[str, ...]  # the entries of a batch that stay on the host
    sp_splitter: Callable[[], Splitter | None]
    sp_before_loading: Callable[[], None]
    sp_counts_ranks = False

    @property
    def num_processes(self) -> int:
        return super().num_processes if self.sp_counts_ranks else self.sp_broadcast.group.count

    @property
    def process_index(self) -> int:
        return super().process_index if self.sp_counts_ranks else self.sp_broadcast.group.index

    def split_between_processes(self, inputs: Any, apply_padding: bool = False) -> AbstractContextManager[Any]:
        state = SimpleNamespace(num_processes=self.num_processes, process_index=self.process_index, device=self.device)
        return PartialState.split_between_processes(state, inputs, apply_padding)

    def prepare_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        autocasts = "_original_forward" in vars(model)  # already, since an evaluation
        with shadowed(self, "native_amp", self.native_amp and not autocasts), self.sp_without_dynamo():
            return super().prepare_model(model, *args, **kwargs)

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        with self.sp_without_dynamo():
            return super().prepare(*args, **kwargs)

    def sp_without_dynamo(self) -> AbstractContextManager[None]:
        """A whole parallelized model makes no graph. The setting `compile` fuses its parts."""
        return shadowed(self.state.dynamo_plugin, "backend", DynamoBackend.NO)

    def prepare_data_loader(self, data_loader: Any, device_placement: bool | None = None, **_: Any) -> Any:
        if getattr(data_loader, "_is_accelerate_prepared", False):
            return super().prepare_data_loader(data_loader)
        self.sp_before_loading()
        one_stream = isinstance(data_loader.dataset, IterableDataset) and self.dispatch_batches is not False
        if one_stream and self.split_batches:
            raise SequenceParallelError("With split_batches, an iterable data set needs dispatch_batches=False.")
        prepared = prepare_data_loader(
            data_loader,
            num_processes=1 if one_stream else self.num_processes,
            process_index=0 if one_stream else self.process_index,
            split_batches=self.split_batches,
            rng_types=self.rng_types.copy(),
            dispatch_batches=False,
            even_batches=self.even_batches,
            use_seedable_sampler=self.use_seedable_sampler,
            data_seed=self.dataloader_config.data_seed,
        )
        self._dataloaders.append(prepared)
        placed = self.device_placement if device_placement is None else device_placement
        sharing = Sharing(
            self.sp_broadcast, self.device if placed else None, self.sp_host_keys, one_stream, self.sp_splitter()
        )
        return SharedLoader.install(prepared, sharing)
