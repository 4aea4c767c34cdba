"""Makes one Trainer, and its Accelerator, see each group as one device. Trainers of other models are left alone."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.data_loader import prepare_data_loader
from accelerate.utils import recursively_apply
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import IterableDataset
from transformers import Trainer
from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig

from sp_train.api import parallelize
from sp_train.batch.unpadded import unpad
from sp_train.comm.broadcast import HostBroadcast
from sp_train.comm.groups import Group, current_group
from sp_train.errors import SequenceParallelError
from sp_train.integrations.deepspeed import (
    ACCUMULATION,
    MICRO,
    TOTAL,
    check_batch_size,
    check_engine_config,
    refuse_other_parallelism,
)
from sp_train.integrations.loader import SharedLoader, Sharing
from sp_train.integrations.patching import patch, shadowed
from sp_train.integrations.trl_head import run_fused_head
from sp_train.models.loss import keeping_logits
from sp_train.models.parts import find_sharded
from sp_train.models.sharding import Sharding, sharding_of
from sp_train.settings import SECTION, read_config


def install() -> None:
    patch(Trainer, "__init__", _trainer_init)
    patch(HfTrainerDeepSpeedConfig, "trainer_config_process", _trainer_config_process)


def _trainer_init(original: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
    original(trainer, *args, **kwargs)
    if find_sharded(trainer.model):
        make_group_aware(trainer)


def _trainer_config_process(
    original: Callable[..., None], hf_config: Any, args: Any, *rest: Any, **kwargs: Any
) -> None:
    """Runs as TrainingArguments is made: before the weights load, and before ZeRO-3's loader reads the batch size."""
    total = vars(hf_config).setdefault("sp_written", dict(hf_config.config)).get(TOTAL)
    plain = args.world_size * args.per_device_train_batch_size * args.gradient_accumulation_steps
    # The model is not known yet. A size that suits a plain run may be meant for one, unless the JSON says otherwise.
    if isinstance(total, int) and (total != plain or SECTION in hf_config.config):
        take_over_batch_size(hf_config, total, args, current_group())
    original(hf_config, args, *rest, **kwargs)


def make_group_aware(trainer: Any) -> None:
    """Called on a Trainer that has just been made, for a model with an `sp_` attention name."""
    parallelize(trainer.model)
    sharding = sharding_of(trainer.model)
    assert sharding is not None
    _check_arguments(trainer, sharding.group)
    if trainer.is_deepspeed_enabled:
        plugin = trainer.accelerator.state.deepspeed_plugin
        # The Trainer has filled in "auto" by now, for a plain run.
        written = read_config(trainer.args.deepspeed) if trainer.args.deepspeed else plugin.hf_ds_config.sp_written
        take_over_batch_size(plugin.hf_ds_config, written.get(TOTAL), trainer.args, sharding.group)
        check_engine_config(plugin.deepspeed_config, sharding.group)
        if plugin.zero_stage == 3:
            # Its loader notes every renaming it knows, used or not, and saving would undo them all: Gemma3's weights
            # would be saved as "language_model.model.model...". With none noted, they get transformers' usual names.
            sharding.parts.model._weight_conversions = None

    _mix_in(trainer, GroupTrainer)
    _mix_in(trainer.accelerator, GroupAccelerator)
    trainer.accelerator.sp_trainer = trainer
    trainer.accelerator.sp_broadcast = HostBroadcast(sharding.group, sharding.settings.timeout)
    trainer.gather_function = _rebound(trainer.gather_function, trainer.accelerator.gather_for_metrics)


def take_over_batch_size(hf_config: Any, total: Any, args: Any, group: Group) -> None:
    """Checks the user's `train_batch_size`, and then takes it out: the engine works out its own from the factors."""
    check_batch_size(total, args.per_device_train_batch_size, args.gradient_accumulation_steps, group)
    hf_config.config.pop(TOTAL, None)
    hf_config.config.setdefault(MICRO, args.per_device_train_batch_size)
    hf_config.config.setdefault(ACCUMULATION, args.gradient_accumulation_steps)
    hf_config.mismatches[:] = [line for line in hf_config.mismatches if f"ds {TOTAL}=" not in line]


def _check_arguments(trainer: Any, group: Group) -> None:
    args, parallelism = trainer.args, trainer.accelerator.parallelism_config
    if args.world_size != dist.get_world_size():
        raise SequenceParallelError(
            f"The Trainer sees {args.world_size} process(es), but the job has {dist.get_world_size()}. On a machine "
            "without an accelerator, pass TrainingArguments(use_cpu=True)."
        )
    if args.n_gpu > 1:
        raise SequenceParallelError(
            "One process sees several GPUs. Start one rank for each, with deepspeed or torchrun."
        )
    if parallelism is not None:
        names = ("sp_size", "cp_size", "tp_size")
        refuse_other_parallelism({f"parallelism_config.{name}": getattr(parallelism, name) for name in names})
    if args.neftune_noise_alpha is not None:
        raise SequenceParallelError("neftune_noise_alpha scales its noise by a rank's length, not the row's. Unset it.")
    if group.size > 1 and args.train_sampling_strategy == "batch_rebalance":
        raise SequenceParallelError(
            'train_sampling_strategy="batch_rebalance" deals samples to ranks, not groups. Use "group_by_length".'
        )


def _mix_in(instance: Any, mixin: type) -> None:
    """Puts the mixin before the instance's class, and so also before a subclass's own overrides."""
    own = type(instance)
    instance.__class__ = type(own.__name__, (mixin, own), {"__module__": own.__module__})


def _rebound(function: Any, method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda data: method(data, **getattr(function, "keywords", {}))


class GroupTrainer(Trainer):
    @property
    def sp_sharding(self) -> Sharding:
        sharding = sharding_of(self.model)
        assert sharding is not None
        return sharding

    def sp_shard_models(self) -> None:
        """A subclass may hold more models, such as a reference. At its first loader, they exist but are unused."""
        from_trl = any(base.__module__.startswith("trl.") for base in type(self).__mro__)
        for module in list(vars(self).values()):
            if isinstance(module, nn.Module) and find_sharded(module):
                sharding = sharding_of(parallelize(module))
                if from_trl and sharding is not None:
                    sharding.wrap_forward(sharding.parts.model, run_fused_head)

    def call_model_init(self, *args: Any, **kwargs: Any) -> nn.Module:
        model = super().call_model_init(*args, **kwargs)
        parallelize(model)
        return model

    def get_total_train_batch_size(self, args: Any) -> int:
        return super().get_total_train_batch_size(args) // self.sp_sharding.group.size

    def floating_point_ops(self, inputs: Any) -> float:
        return super().floating_point_ops(inputs) / self.sp_sharding.group.size  # it is summed over the ranks

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        # The skipping loader's set_epoch does not reach a sharded sampler, which would repeat the first epoch's order.
        if hasattr(dataloader, "set_epoch"):
            dataloader.set_epoch(int(self.state.epoch))
        resumed = super().get_resumed_dataloader(dataloader, num_batches)
        return SharedLoader.install(resumed, dataloader.sharing) if hasattr(dataloader, "sharing") else resumed

    def prediction_step(self, model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kw: Any) -> Any:
        if prediction_loss_only:
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **kw)
        with keeping_logits(self.sp_sharding):
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **kw)

    def _wrap_model(self, model: nn.Module, training: bool = True, *args: Any, **kwargs: Any) -> nn.Module:
        """An evaluation before training leaves the model marked as prepared, and so it would be trained without DDP."""
        engine = self.is_deepspeed_enabled or self.is_fsdp_enabled
        if training and not engine and not any(isinstance(part, DistributedDataParallel) for part in model.modules()):
            model = self.model
            model.__dict__.pop("_is_accelerate_prepared", None)
        return super()._wrap_model(model, training, *args, **kwargs)

    def _prepare_inputs(self, inputs: Any) -> Any:
        """Leaves pixels on the host, where the model picks out this rank's."""
        pixels = {key: inputs[key] for key in self.sp_sharding.host_keys if key in inputs}
        if not pixels:
            return super()._prepare_inputs(inputs)
        return {**super()._prepare_inputs({key: inputs[key] for key in inputs if key not in pixels}), **pixels}

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        """Does not count the labels that the model will ignore."""
        model, custom_loss = self.sp_sharding.parts.model, self.compute_loss_func or self.label_smoother
        if model.can_generate() and not custom_loss:
            batch_samples = [
                {**batch, "shift_labels": unpad(batch).targets(batch)} if "labels" in batch else batch
                for batch in batch_samples
            ]
        return super()._get_num_items_in_batch(batch_samples, device)


class GroupAccelerator(Accelerator):
    """A process, here, is a group: data is sharded over groups, and gathering takes one copy from each."""

    sp_trainer: GroupTrainer
    sp_broadcast: HostBroadcast

    @property
    def num_processes(self) -> int:
        return self.sp_broadcast.group.count

    @property
    def process_index(self) -> int:
        return self.sp_broadcast.group.index

    def gather(self, tensor: Any) -> Any:
        group = self.sp_broadcast.group

        def one_per_group(gathered: Tensor) -> Tensor:
            rows = len(gathered) // (group.count * group.size)
            return gathered.unflatten(0, (group.count, group.size, rows))[:, 0].flatten(0, 1)

        if group.size == 1:
            return super().gather(tensor)
        if group.count == 1:  # whole logits are too large to gather only to drop the copies
            return recursively_apply(torch.atleast_1d, tensor, error_on_other_type=True)
        return recursively_apply(one_per_group, super().gather(tensor))

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        try:
            recursively_apply(lambda tensor: tensor, input_data, error_on_other_type=True)
        except TypeError:
            use_gather_object = True
        if use_gather_object and self.sp_broadcast.group.rank > 0:
            input_data = []  # objects are joined as lists
        return super().gather_for_metrics(input_data, use_gather_object)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        reduced = super().reduce(tensor, reduction, scale)
        size = self.sp_broadcast.group.size
        if reduction != "sum":
            return reduced
        return recursively_apply(lambda total: total / size if total.is_floating_point() else total // size, reduced)

    def prepare_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        autocasts = "_original_forward" in vars(model)  # already, since an evaluation
        with shadowed(self, "native_amp", self.native_amp and not autocasts):
            return super().prepare_model(model, *args, **kwargs)

    def prepare_data_loader(self, data_loader: Any, device_placement: bool | None = None, **_: Any) -> Any:
        if getattr(data_loader, "_is_accelerate_prepared", False):
            return super().prepare_data_loader(data_loader)
        self.sp_trainer.sp_shard_models()
        deal = isinstance(data_loader.dataset, IterableDataset) and self.dispatch_batches is not False
        if deal and self.split_batches:
            raise SequenceParallelError("With split_batches, an iterable data set needs dispatch_batches=False.")
        prepared = prepare_data_loader(
            data_loader,
            num_processes=1 if deal else self.num_processes,
            process_index=0 if deal else self.process_index,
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
            self.sp_broadcast, self.device if placed else None, self.sp_trainer.sp_sharding.host_keys, deal
        )
        return SharedLoader.install(prepared, sharing)
