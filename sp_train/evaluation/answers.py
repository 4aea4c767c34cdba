"""Runs a batch of questions. Prompts, references and options are rows of one batch, so what they share is run once."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sp_train.api import token_logprobs
from sp_train.batch.unpadded import IGNORED
from sp_train.data.collate import Collator
from sp_train.data.encode import Sample, SampleEncoder
from sp_train.data.questions import Question
from sp_train.evaluation.options import EvaluationOptions
from sp_train.models.generation.scoring import generate_and_score
from sp_train.models.sharding import Sharding
from sp_train.trainers.collator import MEDIA, DividedCollator
from sp_train.trainers.reading import PixelReader, with_pixels

_GREEDY = {"do_sample": False, "temperature": None, "top_k": None, "top_p": None}


@dataclass(frozen=True)
class Request:
    """The samples that the measures need for one row."""

    name: str
    tokens: int  # of its prompt, or of its text if it has none
    prompt: Sample | None  # to generate from
    answered: Sample | None  # for the loss
    options: dict[str, Sample]  # by letter

    @classmethod
    def of(cls, question: Question, options: EvaluationOptions, end_tokens: Sequence[int]) -> "Request":
        """Raises `BadRow`."""
        name, measures = str(question.row), options.measures
        if question.is_document:
            text = question.answered()
            assert text is not None
            return cls(name, len(text.input_ids), None, text if "loss" in measures else None, {})
        prompt, reference = question.prompt(), question.reference
        letters = question.choices if "choice_logprob" in measures and reference in question.choices else {}
        return cls(
            name,
            len(prompt.input_ids),
            prompt if options.needs_predictions or reference is None else None,
            question.answered() if "loss" in measures else None,
            {letter: _option(question, letter, end_tokens) for letter in letters},
        )

    @property
    def scored(self) -> list[Sample]:
        return [*filter(None, [self.answered]), *self.options.values()]

    @property
    def samples(self) -> list[Sample]:
        return [*filter(None, [self.prompt]), *self.scored]


@dataclass
class Answer:
    """What the model has made of a `Request`."""

    prediction: str | None = None
    truncated: bool = False  # whether the prediction reached `max_new_tokens`
    began_reasoning: bool = False  # whether it was truncated, and the prompt ended by opening a <think> block
    loss: float | None = None  # the mean over the labelled tokens
    loss_tokens: int = 0
    option_logprobs: dict[str, float] = field(default_factory=dict)
    fault: str | None = None  # of its media, if it was skipped for that


@dataclass
class Batch:
    requests: Sequence[Request]
    prompts: int  # how many rows generate. They come first.
    inputs: dict[str, Any]
    faults: dict[str, str] = field(default_factory=dict)  # by the request's name

    def wait_for_pixels(self) -> None:
        """All ranks of the group call this together."""
        media, self.inputs = self.inputs.get(MEDIA), with_pixels(self.inputs)
        self.faults = {span.name: fault for span, fault in media.faults.items()} if media else {}


class Answerer:
    """All ranks of the job make it together."""

    def __init__(
        self, model: nn.Module, sharding: Sharding, encoder: SampleEncoder, options: EvaluationOptions
    ) -> None:
        self._model, self._sharding, self._tokenizer = model, sharding, encoder.tokenizer
        self._collator = DividedCollator(Collator(encoder))
        self._reader = PixelReader(self._collator, model)

        own = options.generation.get("eos_token_id", sharding.parts.model.generation_config.eos_token_id)
        self._end_tokens = [*np.ravel(own if own is not None else []).tolist(), *end_tokens_of(encoder)]
        self._generation = (
            ({} if options.generation.get("do_sample") else _GREEDY)
            | {"num_beams": 1}
            | options.generation
            | {"max_new_tokens": options.max_new_tokens, "num_return_sequences": 1, "return_dict_in_generate": False}
            | {"eos_token_id": self._end_tokens, "pad_token_id": self._end_tokens[0], "tokenizer": self._tokenizer}
        )

    def start(self, requests: Sequence[Request], generates: bool) -> Batch:
        """Begins to decode this rank's frames.

        Under ZeRO-3 and FSDP all groups must take the same path, so one with nothing to generate or to run has a dummy.
        """
        prompts = [(request.name, request.prompt) for request in requests if request.prompt]
        scored = [(request.name, sample) for request in requests for sample in request.scored]
        dummy = [("", Sample(np.full(2, self._end_tokens[0]), np.full(2, IGNORED)))]
        if generates:
            prompts = prompts or dummy
        inputs = self._collator.collate([[row] for row in [*prompts, *scored] or dummy])
        if MEDIA in inputs and not getattr(self._sharding.adapter.media, "divides_tower", False):
            self._sharding.log_once("whole tower", "This model's tower is not divided: every rank reads all media.")
        if generates:
            inputs |= _padded_on_the_left(inputs)
        return Batch(requests, len(prompts), self._reader.start(inputs))

    @torch.no_grad()
    def run(self, batch: Batch) -> list[Answer]:
        device, on_host = self._sharding.device, self._sharding.host_keys
        inputs = {
            key: value.to(device) if isinstance(value, Tensor) and key not in on_host else value
            for key, value in batch.inputs.items()
        }
        if batch.prompts:
            has_prompts = any(request.prompt for request in batch.requests)
            generation = self._generation | ({} if has_prompts else {"max_new_tokens": 1, "min_new_tokens": None})
            tokens, logprobs = generate_and_score(self._sharding.parts.model, inputs, batch.prompts, **generation)
        else:
            tokens, logprobs = torch.empty(0), token_logprobs(self._model, inputs)

        replies, sums = iter(tokens.tolist()), iter(logprobs.cpu().sum(1, dtype=torch.float64).tolist())
        answers = []
        for request in batch.requests:
            answer = Answer(fault=batch.faults.get(request.name))
            if request.prompt:
                answer.prediction, answer.truncated = self._decoded(next(replies))
                ending = self._tokenizer.decode(request.prompt.input_ids[-16:])
                answer.began_reasoning = answer.truncated and ending.rstrip().endswith("<think>")
            if request.answered:
                answer.loss_tokens = int((request.answered.labels != IGNORED).sum())
                total = next(sums)
                answer.loss = -total / answer.loss_tokens if answer.loss_tokens else None
            answer.option_logprobs = {letter: next(sums) for letter in request.options}
            answers.append(answer)
        return answers

    def _decoded(self, tokens: list[int]) -> tuple[str, bool]:
        end = next((at for at, token in enumerate(tokens) if token in self._end_tokens), len(tokens))
        text = self._tokenizer.decode(tokens[:end], skip_special_tokens=True)
        return text, end == self._generation["max_new_tokens"]


def end_tokens_of(encoder: SampleEncoder) -> list[int]:
    """The tokenizer's end token, and those with which the chat template ends an answer."""
    return [token for token in (encoder.tokenizer.eos_token_id, *encoder.end_token_ids()) if token is not None]


def _option(question: Question, letter: str, end_tokens: Sequence[int]) -> Sample:
    """The end token is not scored, since a model may well go on after the letter."""
    sample = question.answered(question.option_as_answer(letter))
    assert sample is not None
    return replace(sample, labels=np.where(np.isin(sample.labels, end_tokens), IGNORED, sample.labels))


def _padded_on_the_left(inputs: dict[str, Any]) -> dict[str, Tensor]:
    keys = ["input_ids", "labels", "attention_mask", *(key for key in inputs if key.endswith("token_type_ids"))]
    padding = (inputs["attention_mask"] == 0).sum(1).tolist()
    rolled = {key: torch.stack([*map(torch.roll, inputs[key], padding)]) for key in keys}
    # A repetition penalty also counts the padding, so each row is padded with a token that it has anyway.
    ids = rolled["input_ids"]
    return rolled | {"input_ids": ids.where(rolled["attention_mask"].bool(), ids[:, -1:])}
