"""One forward and backward of a small model, and how far two of them lie apart."""

import copy
import math
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from sp_train.compat.copies import from_config
from sp_train.models.media.encoding import batch_norms
from sp_train.models.sharding import predicts_tokens
from sp_train.verify.cases import Batch, Case, Sampler
from sp_train.verify.shrink import small_configs


@dataclass(frozen=True)
class StepResult:
    loss: float
    gradients: dict[str, Tensor]


@dataclass(frozen=True)
class Difference:
    """Both are shares of what "exact" allows: 1e-5 of the value, plus for a gradient 1e-7 of the whole gradient."""

    loss: float
    gradient: float
    parameter: str  # whose gradient is the worst

    @property
    def worst(self) -> float:
        return max(self.loss, self.gradient)


@dataclass(frozen=True)
class Small:
    """A shrunken plain model that is known to run, and its results."""

    model: PreTrainedModel
    config: PreTrainedConfig
    seed: int
    steps: list[tuple[Case, StepResult]]

    def twin(self, attention: str) -> PreTrainedModel:
        return build(type(self.model), self.config, attention, self.seed)


def shrink(
    kind: type[PreTrainedModel], config: PreTrainedConfig, unit: int = 8, seed: int = 0, for_real_data: bool = False
) -> Small:
    """Every length in the configuration becomes `unit`. If no copy runs, the smallest one's error is raised."""
    errors, text_only = [], []
    for small in small_configs(kind, config, unit, for_real_data):
        try:
            model = build(kind, small, "eager", seed)
            sampler = Sampler(copy.deepcopy(model), unit, seed)
            text, images = sampler.text_cases(), sampler.media_cases()
            steps = _plain_steps(model, [*text, *images])
        except Exception as error:
            errors.append(error)
            continue
        with suppress(Exception):  # audio is then refused, and the rest still checked
            steps += _plain_steps(model, sampler.audio_cases())
        text_only.append(Small(model, small, seed, steps))
        if images or getattr(small, "vision_config", None) is None or len(text_only) == 2:
            return text_only[-1 if images else 0]
    if text_only:
        return text_only[0]
    raise errors[0]


def _plain_steps(model: PreTrainedModel, cases: list[Case]) -> list[tuple[Case, StepResult]]:
    """Each on a fresh copy, since a dynamic rotary embedding remembers the longest row that it has seen."""
    steps = [(case, take_step(copy.deepcopy(model), case.plain, case.checkpointed)) for case in cases]
    if not all(math.isfinite(step.loss + _norm(step)) for _, step in steps):
        raise ValueError("its loss or its gradient is not finite")
    return steps


def build(kind: type[PreTrainedModel], config: PreTrainedConfig, attention: str, seed: int) -> PreTrainedModel:
    """The same weights at every call. None is zero or small, since a gate that starts shut would hide its layer."""
    torch.default_generator.manual_seed(seed)
    model = from_config(kind, copy.deepcopy(config), attention, torch.float32)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):  # a recurrence that remembers
                weight.uniform_(-3, -1)
            elif weight.is_floating_point() and weight.squeeze().ndim > 1:
                weight.normal_(std=max(weight.shape[-2:]) ** -0.5 if weight.ndim < 4 else weight[0].numel() ** -0.5)
            elif weight.is_floating_point():
                weight.add_(torch.randn_like(weight), alpha=0.2)
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        _soften(module)
    model.train()
    for norm in set(batch_norms([model])) - set(batch_norms([model.get_decoder()])):
        norm.eval()  # a tower's is refused when it is called in training mode
    return model


def _soften(attention: nn.Module) -> None:
    """Some models leave the scaling of scores to training. On random weights, their softmax would magnify rounding."""
    scaling, dim = getattr(attention, "scaling", None), getattr(attention, "head_dim", None)
    weights = (getattr(getattr(attention, name, None), "weight", None) for name in ("q_norm", "q_proj"))
    weight = next((weight for weight in weights if weight is not None), None)
    if weight is not None and isinstance(scaling, float) and dim and (sharpness := scaling * dim**0.5) > 2:
        weight.detach().div_(sharpness)


def take_step(model: PreTrainedModel, batch: Batch, checkpointed: bool = False) -> StepResult:
    if checkpointed and model.supports_gradient_checkpointing:
        model.activation_checkpointing_enable()
    elif model.is_activation_checkpointing:
        model.activation_checkpointing_disable()
    batch = {key: value.clone() if isinstance(value, Tensor) else value for key, value in batch.items()}
    loss = model(**batch, use_cache=False).loss if predicts_tokens(model) else _probe(model, batch)
    loss.backward()
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    gradients = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in trained.items()}
    model.zero_grad()
    return StepResult(loss.item(), gradients)


def _probe(model: PreTrainedModel, batch: Batch) -> Tensor:
    """A loss for a model that has none. It weighs a token's state by the token, so that any layout gives the same."""
    ids = batch["input_ids"]
    outputs = model(**{key: value for key, value in batch.items() if key != "labels"}, use_cache=False)
    states = outputs["last_hidden_state"][batch.get("attention_mask", torch.ones_like(ids)).bool()]
    tokens = ids[batch.get("attention_mask", torch.ones_like(ids)).bool()]
    targets = (tokens[:, None] * torch.arange(1, states[0].numel() + 1, device=ids.device)).sin()
    loss = (states.flatten(1) - targets).square().mean()
    if outputs.get("pooler_output") is not None and not {"attention_mask", "position_ids"} & batch.keys():
        loss = loss + (outputs["pooler_output"] - 1).square().mean()
    return loss


def compare(got: StepResult, wanted: StepResult) -> Difference:
    floor = 1e-7 * _norm(wanted)
    errors = {
        name: _share(float((got.gradients[name] - gradient).norm()), 1e-5 * float(gradient.norm()) + floor)
        for name, gradient in wanted.gradients.items()
    }
    worst = max(errors, key=errors.__getitem__)
    return Difference(_share(abs(got.loss - wanted.loss), 1e-5 * abs(wanted.loss)), errors[worst], worst)


def nudged_copy(plain: nn.Module, seed: int = 0) -> nn.Module:
    """A copy whose weights differ in their last bit."""
    nudged, generator = copy.deepcopy(plain), torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in nudged.parameters():
            steps = torch.randint(-1, 2, weight.shape, generator=generator, dtype=torch.int8).to(weight.device)
            weight.mul_(1 + steps * torch.finfo(torch.float32).eps)
    return nudged


def rounding(plain: PreTrainedModel, case: Case, wanted: StepResult) -> float:
    """The difference that rounding alone can explain: twice what a change in the weights' last bit makes.

    That varies threefold from one such change to the next, so it is the largest of a few.
    """
    steps = (take_step(nudged_copy(plain, seed), case.plain, case.checkpointed) for seed in range(3))
    return 2 * max(compare(step, wanted).worst for step in steps)


def _share(error: float, allowed: float) -> float:
    return 0.0 if error == 0 else error / allowed if allowed > 0 and not math.isnan(error) else math.inf


def _norm(step: StepResult) -> float:
    return math.hypot(*(float(gradient.norm()) for gradient in step.gradients.values()))
