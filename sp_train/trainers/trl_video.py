"""TRL's GRPO trainer on the rows that `finetune` reads, videos included.

TRL itself passes only images to the model. Here it is handed the prompts as token ids, and each call of the model is
given the media of the rows that it has. A rank decodes only its own frames, once for all rollouts of a batch.
"""

import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import datasets
import torch
import torch.distributed as dist
from torch import Tensor, nn
from trl import GRPOConfig, GRPOTrainer

from sp_train.comm.failures import on_every_rank
from sp_train.compat.patching import require_names, surrounded
from sp_train.data import DataError, DataOptions
from sp_train.data.collate import Collator
from sp_train.data.encode import Sample, SampleEncoder
from sp_train.data.errors import AmbiguousRow, BadRow
from sp_train.data.media.served import served_processor
from sp_train.data.questions import Question
from sp_train.data.sources import Names, all_rows, open_sources
from sp_train.errors import SequenceParallelError
from sp_train.models.sharding import sharding_of
from sp_train.trainers.collator import DividedCollator
from sp_train.trainers.reading import PixelReader, with_pixels

logger = logging.getLogger(__name__)

ROW = "sp_row"  # in TRL's batches, each rollout's row of the data

# If one of these were gone, ours would never be called, and the model would not see the videos.
require_names(GRPOTrainer, "_generate_and_score_completions", "_tokenize_prompts")
require_names(GRPOTrainer, "_compute_loss", "_get_per_token_logps_and_entropies")


@dataclass(frozen=True)
class _Media:
    """Of a batch's prompts, as arguments of the model."""

    rows: tuple[int, ...]
    prompts: list[Sample]
    token_types: dict[str, Tensor]  # each [rows, tokens], padded on the right
    arguments: dict[str, Any]  # pixels, grids and times


class VideoGRPOTrainer(GRPOTrainer):
    """Reward functions get `reference`, `choices` (by letter) and `row` beside TRL's usual arguments.

    `model` has an `sp_` attention name. Other keywords are those of `GRPOTrainer`.
    """

    def __init__(
        self,
        model: nn.Module,
        reward_funcs: Any,
        args: GRPOConfig,
        data: Names,
        processor: Any,
        options: DataOptions,
        **kwargs: Any,
    ) -> None:
        if args.use_vllm or any(kwargs.get(name) for name in ("tools", "rollout_func", "environment_factory")):
            raise SequenceParallelError("Rollouts on video come from the sharded generate, with no vLLM and no tools.")
        # Damage that only decoding finds always stops the run: by then, TRL counts on the row's rollouts.
        self._encoder = SampleEncoder(processor, replace(options, skip_bad_rows=False))
        rows = all_rows(itertools.chain(*open_sources(data, options)))
        self._rows = [row._replace(load=partial(row.source.read, row.place)) for row in rows]
        usable = sorted(itertools.chain(*on_every_rank(partial(self._usable_rows, options))))
        if not usable:
            raise DataError("The data has no row to train on that is within max_length.")
        if len(usable) < len(self._rows) and dist.get_rank() == 0:
            logger.warning("%d of %d row(s) are bad or too long.", len(self._rows) - len(usable), len(self._rows))
        dataset = datasets.Dataset.from_dict({ROW: usable})
        args.remove_unused_columns = False
        served = served_processor(processor, options)
        super().__init__(model, reward_funcs, args, dataset, processing_class=served, **kwargs)

        sharding = sharding_of(self.model)
        if sharding is None:
            raise SequenceParallelError('Load the model with attn_implementation="sp_auto", after sp_train.enable.')
        self._sharding, self._collator = sharding, DividedCollator(Collator(self._encoder))
        self._reader = PixelReader(self._collator, self.model)
        self._last: _Media | None = None
        self._batch: list[int] = []  # the row of each rollout that TRL is working on
        # A sampled placeholder would be taken for one more frame's.
        config, own = sharding.parts.model.config, self.generation_config.suppress_tokens or []
        marks = [getattr(config, f"{kind}_token_id", None) for kind in ("image", "video", "audio", "vision_start")]
        self.generation_config.suppress_tokens = [*own, *(token for token in marks if token is not None)]

    def _usable_rows(self, options: DataOptions) -> list[int]:
        """Checks this rank's share of the rows."""
        usable, limit = [], options.max_length
        for row in range(dist.get_rank(), len(self._rows), dist.get_world_size()):
            try:
                tokens = len(self._question(row).prompt().input_ids)
            except BadRow as error:
                if not options.skip_bad_rows or isinstance(error, AmbiguousRow):
                    raise DataError(f"{self._rows[row]}: {error}. Fix the row.") from None
                logger.warning("skipped %s: %s", self._rows[row], error)
            else:
                usable += [row] if limit is None or tokens <= limit else []
        return usable

    def _question(self, row: int) -> Question:
        return Question(self._rows[row], self._encoder)

    def _columns(self, row: int, prompt: Sample) -> dict[str, Any]:
        """What TRL logs, and hands to the reward functions."""
        question, text = self._question(row), self._encoder.tokenizer.decode(prompt.input_ids, skip_special_tokens=True)
        known = {"reference": question.reference, "choices": question.choices, "row": question.fields}
        return {"prompt": [{"role": "user", "content": text}], **known}

    def _media(self, rows: Sequence[int]) -> _Media:
        """The last batch's are kept, so that its rollouts, their log-probabilities and its step decode them once."""
        if self._last is None or self._last.rows != tuple(rows):
            self._last = None
            by_row = {row: self._question(row).prompt() for row in dict.fromkeys(rows)}
            batch = self._collator.collate([[(self._rows[row], by_row[row])] for row in rows])
            batch = with_pixels(self._reader.start(batch), stand_ins=True)
            types = {key: batch.pop(key) for key in list(batch) if key.endswith("token_type_ids")}
            device, on_host = self.accelerator.device, self._sharding.host_keys
            arguments = {
                key: value.to(device) if isinstance(value, Tensor) and key not in on_host else value
                for key, value in batch.items()
                if key not in ("input_ids", "attention_mask", "labels", "position_ids")
            }
            self._last = _Media(tuple(rows), [by_row[row] for row in rows], types, arguments)
        return self._last

    def _with_media(self, rows: Sequence[int], call: Callable[..., Any], /, **inputs: Any) -> Any:
        """Calls the model, or its `generate`, on a batch of these rows whose prompts are padded on the left."""
        media, ids = self._media(rows), inputs["input_ids"]
        starts = inputs["attention_mask"].argmax(1).tolist()
        for key, types in media.token_types.items():
            widened = nn.functional.pad(types, (0, ids.shape[1] - types.shape[1]))
            inputs[key] = torch.stack([*map(torch.roll, widened, starts)]).to(ids.device)
        return call(**inputs, **media.arguments)

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        self._batch = [item[ROW] for item in inputs]
        prompts = dict(zip(self._batch, self._media(self._batch).prompts, strict=True))
        columns = {row: self._columns(row, prompt) for row, prompt in prompts.items()}
        with surrounded(self._sharding.parts.model, "generate", partial(self._with_media, self._batch)):
            batch = super()._generate_and_score_completions([columns[row] for row in self._batch])
        return batch | {ROW: torch.tensor(self._batch)}

    def _tokenize_prompts(self, prompts: list[Any]) -> tuple[Any, ...]:
        _, *no_images = super()._tokenize_prompts(["."])  # what follows the ids differs between TRL's releases
        return [prompt.input_ids.tolist() for prompt in self._media(self._batch).prompts], *no_images

    def _compute_loss(self, model: nn.Module, inputs: Mapping[str, Any]) -> Tensor:
        """TRL has shuffled the rollouts. In their first order, they need the media that have already been decoded."""
        rows, first = inputs[ROW].tolist(), self._last.rows if self._last else ()
        order = sorted(range(len(rows)), key=lambda at: first.index(rows[at]) if rows[at] in first else -1 - rows[at])
        self._batch = [rows[at] for at in order]
        per_row = {key: value[order] for key, value in inputs.items() if isinstance(value, Tensor) and value.ndim}
        return super()._compute_loss(model, {**inputs, **per_row})

    def _get_per_token_logps_and_entropies(
        self,
        model: nn.Module,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        **kwargs: Any,
    ) -> Any:
        """TRL calls the model on one slice of the rows after another."""
        rows = iter(self._batch)

        def forward(**inputs: Any) -> Any:
            return self._with_media([*itertools.islice(rows, len(inputs["input_ids"]))], model, **inputs)

        return super()._get_per_token_logps_and_entropies(
            forward, input_ids, attention_mask, logits_to_keep, batch_size, **kwargs
        )
