"""Decides how a model from outside the table is sharded, by trying each way on a shrunken copy."""

import copy
import inspect
import logging
import re
import time
from dataclasses import dataclass, replace
from functools import partial

from transformers import PreTrainedModel

from sp_train.comm.failures import on_first_rank
from sp_train.comm.groups import Group
from sp_train.compat.copies import apart_from_the_job, ties_by_position
from sp_train.errors import SequenceParallelError, UnsupportedModelError
from sp_train.models.adapters import Adapter
from sp_train.models.parallelize import shard
from sp_train.models.parts import ModelParts
from sp_train.models.sharding import predicts_tokens
from sp_train.settings import Settings
from sp_train.verify.blame import first_to_differ, tracing, where_raised
from sp_train.verify.cases import BRANCHING, SEVERAL, TOKEN_TYPES, Case
from sp_train.verify.media import Steps, as_it_is_read, with_audio, with_media
from sp_train.verify.step import Small, StepResult, compare, rounding, shrink, take_step
from sp_train.verify.threads import simulate

logger = logging.getLogger("sp_train")

SETTINGS = Settings(kernel="reference", tile_tokens=16)
# Rounding in a deep random model can pass the bound of "exact". A real difference passes it thousands of times over.
MARGIN = 20
TEXT_INPUTS = re.compile(
    r"self|kwargs|input_ids|inputs_embeds|attention_mask|position_ids|(shift_)?labels|.*logits_to_keep|"
    r"(use_)?cache.*|past_key_values|output_.*|return_dict|num_items_in_batch|cu_seq_lens_.|max_length_.|seq_idx"
)

_verdicts: dict[tuple[type, str, bool], Adapter | str] = {}


def checked_adapter(parts: ModelParts) -> Adapter:
    """The exact adapter that needs least memory. The first rank of the job, if there is one, finds it for all."""
    verdict = on_first_rank(partial(_verdict, subject_of(parts)))
    if isinstance(verdict, Adapter):
        return verdict
    raise UnsupportedModelError(
        f"{type(parts.model).__name__} cannot be sharded: {verdict}. Load it with another attention name, or say "
        f'how to shard it with sp_train.register_adapter("{parts.model.config.model_type}", ...).'
    )


def subject_of(parts: ModelParts) -> PreTrainedModel:
    """A classification head is handed the backbone's whole outputs, so only the backbone is in question."""
    return parts.model if predicts_tokens(parts.model) else parts.backbone


def confirmed_adapter(parts: ModelParts, listed: Adapter) -> Adapter:
    """The table's adapter, if it is exact with this release of transformers too. Otherwise what the check finds."""
    return listed if on_first_rank(partial(_verdict, subject_of(parts), listed)) == "exact" else checked_adapter(parts)


def _verdict(model: PreTrainedModel, listed: Adapter | None = None) -> Adapter | str:
    """An adapter, or why there is none. Of a `listed` adapter, only whether it is "exact"."""
    try:
        key = type(model), repr(model.config.to_dict()), listed is None
        if key not in _verdicts:
            started = time.monotonic()
            with apart_from_the_job(), ties_by_position():
                (_verdicts[key],) = simulate(1, lambda _: _examine(model, listed))
            logger.info("checked a shrunken %s in %.1f s", type(model).__name__, time.monotonic() - started)
        return _verdicts[key]
    except Exception as error:
        return f"it is not among the tested types, and a shrunken copy could not be run to check it ({_brief(error)})"


def _examine(model: PreTrainedModel, listed: Adapter | None) -> Adapter | str:
    small = shrink(type(model), model.config)
    trial = _Trial(small, small.twin("sp_allgather"))
    if listed is not None:
        sees = listed.media is None or any(case.media for case, _ in small.steps)
        return "exact" if sees and trial.passes(listed, small.steps) else "different"
    text = _adapter_for_text(trial)
    if isinstance(text, str):
        return text
    return with_audio(small, with_media(small, text, trial.passes), trial.passes)


def _adapter_for_text(trial: "_Trial") -> Adapter | str:
    """It refuses every other input."""
    model = trial.small.model
    text = [(case, step) for case, step in trial.small.steps if not case.media]
    unpacked = [pair for pair in text if not pair[0].packed and pair[0].name != BRANCHING]
    branching = [pair for pair in text if pair[0].name == BRANCHING]
    packed = [pair for pair in text if pair[0].packed]

    losses = (True, False) if predicts_tokens(model) else (True,)
    failure = None
    for adapter in (Adapter(lean=lean, tiled_loss=tiled) for tiled in losses for lean in (True, False)):
        if (failure := trial.failure(adapter, unpacked)) is None:
            break
    if failure:
        return failure if isinstance(failure, str) else trial.explain(adapter, failure)

    shares = bool(branching) and trial.passes(replace(adapter, shares_prefixes=True), branching)
    tiles = trial.passes(replace(adapter, tiled_layers=True), unpacked)
    packs = trial.passes(adapter, packed)
    if not packs and adapter.tiled_loss and trial.passes(replace(adapter, tiled_loss=False), packed):
        packs, adapter = True, replace(adapter, tiled_loss=False)  # a loss of its own, which must be shown no borders
    refused = tuple(name for name in inputs_beyond_text(type(model)) if name not in TOKEN_TYPES)
    return replace(adapter, packing=packs, refused_inputs=refused, shares_prefixes=shares, tiled_layers=tiles)


def inputs_beyond_text(kind: type[PreTrainedModel]) -> list[str]:
    return [name for name in inspect.signature(kind.forward).parameters if not TEXT_INPUTS.fullmatch(name)]


@dataclass(frozen=True)
class _Trial:
    small: Small
    twin: PreTrainedModel  # with an sp_ attention name

    def passes(self, adapter: Adapter, steps: Steps) -> bool:
        return self.failure(adapter, steps) is None

    def failure(self, adapter: Adapter, steps: Steps) -> "Case | str | None":
        """The first case in which two ranks differ from the plain model, or else where and how they crash."""
        for case, wanted in steps:
            models = self._pair()
            try:
                first, second = simulate(2, partial(self._step, models, adapter, case))
            except Exception as error:
                where = where_raised(error, models[0]) or where_raised(error, models[1])
                return f"{where or 'it'} fails on a part of the tokens ({_brief(error)})"
            if compare(_mean(first, second), wanted).worst > MARGIN:
                return case
        return None

    def explain(self, adapter: Adapter, case: Case) -> str:
        wanted = next(step for other, step in self.small.steps if other is case)
        got = _mean(*simulate(2, partial(self._step, self._pair(), adapter, case)))
        if compare(got, wanted).worst <= 2 * rounding(self.small.model, case, wanted):
            return "a shrunken copy could not be run to check it, since it magnifies its own rounding too much"
        models, reference = self._pair(), copy.deepcopy(self.small.model)
        with tracing(reference) as plain, tracing(models[0]) as first, tracing(models[1]) as second:
            take_step(reference, case.plain)
            simulate(2, partial(self._step, models, adapter, replace(case, checkpointed=False)))
        culprits = filter(None, (first_to_differ(trace, plain) for trace in (first, second)))
        where = min(culprits, key=list(plain).index, default="its loss")
        return f'{where} gives another result on a part of the tokens, in the case "{case.name}" of a shrunken copy'

    def _pair(self) -> list[PreTrainedModel]:
        return [copy.deepcopy(self.twin) for _ in range(2)]

    def _step(self, models: list[PreTrainedModel], adapter: Adapter, case: Case, group: Group) -> StepResult:
        shard(models[group.rank], adapter, replace(SETTINGS, tiled_layers=adapter.tiled_layers), group)
        batch = as_it_is_read(models[group.rank], case.batch) if case.name.startswith(SEVERAL) else case.batch
        return take_step(models[group.rank], batch, case.checkpointed)


def _mean(first: StepResult, second: StepResult) -> StepResult:
    gradients = {name: (gradient + second.gradients[name]) / 2 for name, gradient in first.gradients.items()}
    return StepResult((first.loss + second.loss) / 2, gradients)


def _brief(error: Exception) -> str:
    first = str(error).strip().partition("\n")[0]
    if isinstance(error, SequenceParallelError):
        return re.split(r", so it cannot|\. ", first)[0]
    if "ShardedMask" in first:
        return "it computes with the attention mask itself"
    return f"{type(error).__name__}: {first[:160]}"
