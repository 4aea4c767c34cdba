"""Lets a diffusers model in, once two simulated ranks have run a shrunken copy of it exactly."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from sp_train.comm.failures import on_first_rank
from sp_train.comm.groups import Group, current_group
from sp_train.compat.copies import apart_from_the_job
from sp_train.compat.diffusers import is_diffusers_model, without_npu_operators
from sp_train.compat.subclass import map_instances
from sp_train.diffusion.blocks import find_blocks
from sp_train.diffusion.model import SHARDING, refuse_other_attention, shard_transformer
from sp_train.diffusion.tensor import DiffusionSharding, ShardedTensor, as_whole
from sp_train.errors import SequenceParallelError, UnsupportedModelError, suggest
from sp_train.layout.cost import STRATEGIES
from sp_train.models.adapters import registered_adapter
from sp_train.settings import current_settings
from sp_train.verify.blame import where_raised
from sp_train.verify.diffusion.shrink import SmallTransformer, denoising_step, rounding, shrink_transformer
from sp_train.verify.step import StepResult, compare
from sp_train.verify.threads import simulate
from sp_train.verify.verdict import MARGIN, SETTINGS

UNBUILT = "no shrunken copy of it could be run to check it"


@dataclass(frozen=True)
class TransformerVerdict:
    refusal: str | None = None
    undivided: tuple[str, ...] = ()  # the operations inside its blocks that need all tokens


_verdicts: dict[tuple[type, str], TransformerVerdict] = {}


def admit(model: nn.Module, strategy: str) -> None:
    group, strategy = current_group(), strategy.removeprefix("sp_")
    if strategy not in STRATEGIES:
        raise SequenceParallelError(f"strategy={strategy!r} is unknown.{suggest(strategy, STRATEGIES)}")
    transformer = _find_transformer(model)
    if SHARDING in vars(transformer):
        return
    refuse_other_attention(transformer)
    kind = type(transformer)
    if registered_adapter(kind.__name__) is None and (
        refusal := on_first_rank(partial(verdict_on, kind, transformer.config)).refusal
    ):
        raise UnsupportedModelError(
            f"{kind.__name__} cannot be sharded: {refusal}. If you have compared it with the plain model yourself, "
            f'skip this check with sp_train.register_adapter("{kind.__name__}", sp_train.Adapter()).'
        )
    shard_transformer(transformer, DiffusionSharding(group, current_settings(), strategy))


def _find_transformer(model: nn.Module) -> Any:
    """The model itself, or the one inside a wrapper such as peft's."""
    found = [module for module in model.modules() if is_diffusers_model(module)]
    if not set(found) <= set(found[0].modules()):
        kinds = ", ".join(type(module).__name__ for module in found)
        raise SequenceParallelError(f"{type(model).__name__} holds {kinds}. Call parallelize on each transformer.")
    return found[0]


def verdict_on(kind: type, config: Mapping[str, Any]) -> TransformerVerdict:
    key = kind, repr(config)
    if key not in _verdicts:
        with apart_from_the_job(), without_npu_operators():
            (_verdicts[key],) = simulate(1, lambda _: _examine(kind, config))
    return _verdicts[key]


def _examine(kind: type, config: Mapping[str, Any]) -> TransformerVerdict:
    try:
        small = shrink_transformer(kind, config)
    except UnsupportedModelError as error:
        return TransformerVerdict(_brief(error))
    except Exception as error:
        return TransformerVerdict(f"{UNBUILT} ({_brief(error)})")
    undivided: set[str] = set()
    for case in small.cases:
        models = [copy.deepcopy(small.model) for _ in range(2)]
        try:
            (first, divided), (second, _) = simulate(2, partial(_step, models, small.cases[case]))
        except Exception as error:
            where = where_raised(error, models[0]) or where_raised(error, models[1])
            return TransformerVerdict(f"{where or 'it'} fails on a part of the tokens ({_brief(error)})")
        if not divided:
            return TransformerVerdict("none of its blocks takes a sequence of tokens")
        mean = {name: (gradient + second.gradients[name]) / 2 for name, gradient in first.gradients.items()}
        difference = compare(StepResult(first.loss, mean), small.steps[case]).worst
        if difference > MARGIN and difference > 2 * rounding(small, case):
            return TransformerVerdict(f"{_first_to_differ(small, case)} gives another result on a part of the tokens")
        undivided |= vars(models[0])[SHARDING].undivided
    return TransformerVerdict(undivided=tuple(sorted(undivided)))


def _step(models: list[nn.Module], inputs: Mapping[str, Any], group: Group) -> tuple[StepResult, bool]:
    """The result, and whether any block was handed sharded tokens."""
    model = models[group.rank]
    handed: list[type] = []
    shard_transformer(model, DiffusionSharding(group, SETTINGS))
    for block in find_blocks(model):
        block.register_forward_pre_hook(
            lambda _, args, kwargs: handed.extend(map(type, (*args, *kwargs.values()))), with_kwargs=True
        )
    return denoising_step(model, inputs), ShardedTensor in handed


def _first_to_differ(small: SmallTransformer, case: str) -> str:
    """The first module to finish with another output than the plain model's."""

    def outputs(model: nn.Module, group: Group | None) -> dict[str, list[Tensor]]:
        found: dict[str, list[Tensor]] = {}

        def record(label: str, module: nn.Module, args: tuple, output: Any) -> None:
            map_instances(Tensor, lambda x: found.setdefault(label, []).append(as_whole(x).detach().clone()), output)

        if group is not None:
            shard_transformer(model, DiffusionSharding(group, SETTINGS))
        for name, module in model.named_modules():
            module.register_forward_hook(partial(record, f"{name} ({type(module).__name__})".strip()))
        model(**small.cases[case])
        return found

    plain = outputs(copy.deepcopy(small.model), None)
    sharded = simulate(2, lambda group: outputs(copy.deepcopy(small.model), group))[0]
    for label, tensors in sharded.items():
        pairs = zip(tensors, plain.get(label, ()), strict=False)
        if any(x.shape != y.shape or (x * 1.0 - y * 1.0).norm() > 1e-4 * (y * 1.0).norm() for x, y in pairs):
            return label
    return "its backward"


def _brief(error: Exception) -> str:
    first = str(error).strip().partition("\n")[0]
    return (
        first.partition(". ")[0]
        if isinstance(error, SequenceParallelError)
        else f"{type(error).__name__}: {first:.160}"
    )
