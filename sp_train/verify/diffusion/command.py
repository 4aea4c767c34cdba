"""`sp-train verify` for a diffusers model: a shrunken copy on the job's real ranks, against the plain one."""

import copy
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sp_train.comm.device import current_device
from sp_train.comm.groups import current_group
from sp_train.compat.subclass import map_instances
from sp_train.diffusion.model import shard_transformer
from sp_train.diffusion.tensor import DiffusionSharding
from sp_train.errors import SequenceParallelError, UnsupportedModelError
from sp_train.layout.cost import STRATEGIES
from sp_train.settings import current_settings
from sp_train.verify.diffusion.admission import verdict_on
from sp_train.verify.diffusion.shrink import SmallTransformer, denoising_step, rounding, shrink_transformer
from sp_train.verify.step import Difference, StepResult, compare

EXACT, WITHIN_ROUNDING, MISMATCH = "exact", "within rounding", "MISMATCH"


class FoundTransformer(NamedTuple):
    kind: type
    config: dict[str, Any]


def find_model(name: str) -> FoundTransformer | None:
    """The transformer of a diffusers model or pipeline, by its name or folder. None for any other model."""
    config = _read_config(name, "config.json") or _read_config(name, "transformer/config.json")
    if "_class_name" not in config:
        return None
    try:
        import diffusers
    except ImportError as error:
        raise SequenceParallelError(f"{name} is a diffusers model. Run: pip install 'sp_train[diffusion]'") from error
    if not hasattr(diffusers, config["_class_name"]):
        raise SequenceParallelError(f"diffusers {diffusers.__version__} has no {config['_class_name']}. Upgrade it.")
    return FoundTransformer(getattr(diffusers, config["_class_name"]), config)


def _read_config(name: str, file: str) -> dict[str, Any]:
    """Empty if it cannot be read. The path for transformers models then reports why."""
    from huggingface_hub import hf_hub_download

    try:
        return dict(
            json.loads(Path(Path(name, file) if Path(name).is_dir() else hf_hub_download(name, file)).read_bytes())
        )
    except (OSError, ValueError, TypeError):
        return {}


def verify(found: FoundTransformer, strategies: Sequence[str] | None, weights: bool, data: str | None) -> int:
    """On every rank. The first one prints. Returns the exit status."""
    name = found.kind.__name__
    if weights or data:
        raise SequenceParallelError(f"{name} is checked on a shrunken copy alone. Leave out --weights and --data.")
    verdict = verdict_on(*found)
    if verdict.refusal:
        raise UnsupportedModelError(f"{name} cannot be sharded: {verdict.refusal}.")
    small = shrink_transformer(*found, seed=1, checkpointed=True)
    rows = list(comparisons(small, strategies or [strategy for strategy in STRATEGIES if strategy != "auto"]))
    mismatches = sum(row.verdict == MISMATCH for row in rows)
    if dist.get_rank() == 0:
        ranks = f"{dist.get_world_size()} {current_device().type} rank(s)"
        print(f"{name}: a shrunken copy with random weights, in fp32, on {ranks}\n")
        print(f"{'case':28}{'strategy':11}worst error in the output or a gradient")
        for case, strategy, difference, word in rows:
            print(f"{case:28}{strategy:11}{difference.gradient * 1e-5:.1e}  {word}  ({difference.parameter})")
        print(f"\n{mismatches} of {len(rows)} differ." if mismatches else f"\nAll {len(rows)} agree.")
        for operation in verdict.undivided:
            print(f"Exact, but every rank needs all tokens for {operation}.")
    return 1 if mismatches else 0


class TransformerComparison(NamedTuple):
    case: str
    strategy: str
    difference: Difference
    verdict: str


def comparisons(small: SmallTransformer, strategies: Sequence[str]) -> Iterator[TransformerComparison]:
    """Each case under each strategy. All ranks must have the same copy."""
    device = current_device()
    for strategy in strategies:
        model = copy.deepcopy(small.model).to(device)
        shard_transformer(model, DiffusionSharding(current_group(), current_settings(), strategy))
        for case, inputs in small.cases.items():
            step = _averaged_step(model, map_instances(Tensor, lambda x: x.to(device), inputs))
            difference = compare(step, small.steps[case])
            if difference.worst <= 1:
                verdict = EXACT
            else:
                verdict = WITHIN_ROUNDING if difference.worst <= rounding(small, case) else MISMATCH
            yield TransformerComparison(case, strategy, difference, verdict)


def _averaged_step(model: nn.Module, inputs: dict[str, Any]) -> StepResult:
    """With the gradients averaged over the world, as an engine would."""
    step = denoising_step(model, inputs)
    flat = torch.cat([gradient.flatten() for gradient in step.gradients.values()])
    dist.all_reduce(flat)
    parts = flat.div_(dist.get_world_size()).cpu().split([gradient.numel() for gradient in step.gradients.values()])
    pairs = zip(step.gradients.items(), parts, strict=True)
    return StepResult(step.loss, {name: part.view(gradient.shape) for (name, gradient), part in pairs})
