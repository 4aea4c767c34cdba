"""Batches that tell a sharded model from the plain one, if anything does."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedConfig, PreTrainedModel

from sp_train.batch.media import holds_pixels
from sp_train.batch.prefixes import SHORTEST_BRANCH
from sp_train.batch.unpadded import IGNORED
from sp_train.models.families.vision import PIXELS
from sp_train.models.media.towers import levels_of
from sp_train.models.sharding import accepts
from sp_train.verify.images import Form, Noise, Pixels, media_forms
from sp_train.verify.media_layouts import whole_batch
from sp_train.verify.sounds import audio_forms

Batch = dict[str, Any]
TOKEN_TYPES = ("mm_token_type_ids", "moe_mm_token_type_ids", "token_type_ids")
BRANCHING = "rows that begin alike"
SEVERAL, ALIKE = "several", "that begin alike"  # in the names of cases with media

# The media of two rows, as unequal as the processor takes them. Some take videos of only one length, or of one shape.
MEDIA = {
    "image": [[[Noise(8, 12), Noise(4, 4)], [Noise(20, 8)]], [[Noise(8, 12)], [Noise(8, 8)]]],
    "video": [
        [[Noise(4, 8, 8)], [Noise(8, 8, 4)]],
        [[Noise(4, 8, 4)], [Noise(8, 8, 4)]],
        [[Noise(4, 8, 4)], [Noise(8, 16, 4)]],
    ],
    "audio": [[[Noise(9, 3), Noise(4, 0)], [Noise(14, 1)]]],
}


@dataclass(frozen=True)
class Case:
    name: str
    batch: Batch
    plain: Batch  # what the plain model runs in its place: where the batch is packed, a row for each document
    checkpointed: bool = False
    media: tuple[str, ...] = ()  # its modalities

    @property
    def packed(self) -> bool:
        return self.plain is not self.batch


class _Style(NamedTuple):
    """How a model's media are written in its text."""

    modality: str
    form: Form
    token: int
    by_frame: bool  # whether each step of a video's time has a run of placeholders to itself


def token_of(config: PreTrainedConfig, modality: str) -> int:
    """The modality's placeholder, or -1."""
    parts = config, getattr(config, f"{modality}_config", None)
    tokens = (getattr(part, f"{modality}_token_{name}", None) for part in parts for name in ("id", "index"))
    return next((token for token in tokens if isinstance(token, int)), -1)


@dataclass
class Sampler:
    """Draws batches for a model. Its lengths are multiples of `unit`, which should be the model's window or chunk."""

    model: PreTrainedModel
    unit: int = 8
    seed: int = 0
    generator: torch.Generator = field(init=False)

    def __post_init__(self) -> None:
        self.generator = torch.Generator().manual_seed(self.seed)

    def text_cases(self) -> list[Case]:
        unit = self.unit
        row = {key: value for key, value in self.rows([self.text(4 * unit + 5)]).items() if key != "attention_mask"}
        padded = self.rows([self.text(length) for length in (3 * unit + 2, unit + 3, 2 * unit + 5)], left=[1])
        padded["attention_mask"][0, unit : unit + 2] = 0
        padded["labels"][0, unit : unit + 3] = IGNORED
        return [
            Case("one row", row, row),
            Case("padded, checkpointed", padded, padded, checkpointed=True),
            self.packed("packed", [self.text(length) for length in (unit + 3, 2, 3 * unit + 1)]),
            *self._branching(),
        ]

    def _branching(self) -> list[Case]:
        """The shared tokens have equal positions, but lie in unequal columns."""
        if not accepts(self.model, "position_ids"):
            return []
        prefix = self.text(max(2 * self.unit, SHORTEST_BRANCH) + 1)
        batch = self.rows([torch.cat([prefix, self.text(length)]) for length in (self.unit + 5, 2)], left=[1])
        batch["position_ids"] = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
        return [Case(BRANCHING, batch, batch)]

    def media_cases(self) -> list[Case]:
        """Images and video, where the plain model takes them in a form that can be found."""
        styles = [style for modality in ("image", "video") if (style := self._style(modality))]
        cases = [case for style in styles for case in self._cases_in(style)]
        if len(styles) == 2:
            with suppress(Exception):  # some take only one modality in a batch
                (image, pictures), (video, frames) = (self._written(x, _first(x.modality)) for x in styles)
                batch = self.rows([self._among_text(video + image)], style=styles[1]) | pictures | frames
                cases.append(self._run(Case("image and video", batch, batch, media=("image", "video"))))
        return cases

    def audio_cases(self) -> list[Case]:
        style = self._style("audio")
        return list(self._cases_in(style)) if style else []

    def video_case(self, video: Noise) -> Case:
        """One row with this video."""
        style = self._style("video")
        assert style is not None
        runs, pixels = self._written(style, [[video]])
        batch = self.rows([self._among_text(runs)], style=style) | pixels
        return Case("video", batch, batch, media=("video",))

    def _style(self, modality: str) -> _Style | None:
        if modality in PIXELS and not accepts(self.model, PIXELS[modality]):
            return None
        tokens = dict.fromkeys(token_of(self.model.config, one) for one in (modality, "image"))
        for form in media_forms(self.model, modality) if modality in PIXELS else audio_forms(self.model):
            for token, by_frame in product(
                [token for token in tokens if token >= 0], (False, True) if modality == "video" else (False,)
            ):
                with suppress(Exception), torch.no_grad():  # not this model's form
                    style = _Style(modality, form, token, by_frame)
                    batch = self._one(style).batch
                    other = batch | {k: x * -3 for k, x in batch.items() if holds_pixels(k) and x.is_floating_point()}
                    if not torch.equal(*(self.model(**one, use_cache=False)[0] for one in (batch, other))):
                        return style
        return None

    def _cases_in(self, style: _Style) -> Iterator[Case]:
        modality, rows = style.modality, partial(self.rows, style=style)
        yield self._one(style)
        tried = _first(modality)
        runs, pixels = self._written(style, tried)
        samples = [self.text(self.unit + 3), self._among_text(runs)]
        for media in MEDIA[modality]:
            with suppress(Exception):
                runs, several = self._written(style, media)
                half = (len(runs) + 1) // 2
                spread = [self._among_text(runs[:half]), self.text(self.unit + 3), self._among_text(runs[half:])]
                batch = rows(spread) | several
                yield self._run(Case(f"{SEVERAL} {modality}s", batch, batch, media=(modality,)))
                samples, pixels, tried = spread, several, media
                break
        packed = self.packed(f"packed {modality}s", samples, pixels, style)
        yield replace(packed, media=(modality,))
        with suppress(Exception):
            runs, twice = self._written(style, [[one for row in tried for one in row]] * 2)
            prefix = self._among_text(runs[: len(runs) // 2])
            batch = rows([torch.cat([prefix, self.text(length)]) for length in (self.unit + 5, 2)]) | twice
            yield self._run(Case(f"{modality}s {ALIKE}", batch, batch, media=(modality,)))

    def _one(self, style: _Style) -> Case:
        runs, pixels = self._written(style, _first(style.modality))
        batch = self.rows([self.text(self.unit + 3), self._among_text(runs)], style=style) | pixels
        return Case(style.modality, batch, batch, media=(style.modality,))

    def _run(self, case: Case) -> Case:
        """Raises if the plain model does not take it."""
        with torch.no_grad():
            self.model(**case.plain, use_cache=False)
        return case

    def _written(self, style: _Style, media: Sequence[Sequence[Noise]]) -> tuple[list[list[int]], Pixels]:
        """The tokens of each medium or tile, and the model's other arguments for them."""
        model, modality, pixels = self.model, style.modality, style.form(media)
        if modality == "audio":  # a tower's output does not say where a clip ends
            counts = [sum(self._features(modality, style.form([[clip]]))) for row in media for clip in row]
        else:
            counts = self._features(modality, pixels)
        for key in [key for key in pixels if modality in PIXELS and re.fullmatch(f"{modality}.*_mask", key)]:
            pixels[key] = torch.cat([torch.arange(count) % 3 != 1 for count in counts])  # the features to keep
            counts = [int(part.sum()) for part in pixels[key].split(counts)]
        for key in ("second_per_grid_ts", "video_second_per_grid"):
            if modality == "video" and accepts(model, key):
                pixels[key] = torch.full((len(counts),), 0.7)
        steps = pixels["video_grid_thw"][:, 0].tolist() if style.by_frame else [1] * len(counts)
        return [
            self._marked("image" if style.by_frame else modality, [style.token] * (count // own)) * own
            for count, own in zip(counts, steps, strict=True)
        ], pixels

    def _features(self, modality: str, pixels: Pixels) -> list[int]:
        """How many the tower makes of each entry. A model with no method that runs it has to be told that."""
        getter = "get_image_features" if modality in PIXELS else "get_audio_features"
        if (owner := next((x for x in (self.model.base_model, self.model) if hasattr(x, getter)), None)) is None:
            return pixels[f"{modality}_embed_sizes"].tolist()
        whole = whole_batch(owner, modality, pixels)
        with torch.no_grad():
            return list(map(len, levels_of(whole.outputs(owner, whole.pieces(owner, pixels)[0], pixels))))

    def _marked(self, modality: str, placeholders: list[int]) -> list[int]:
        config = self.model.config
        kinds = ("vision", modality, "image") if modality in PIXELS else (modality,)
        kind = next((x for x in kinds if hasattr(config, f"{x}_start_token_id")), modality)
        start, end = (getattr(config, f"{kind}_{edge}_token_id", None) for edge in ("start", "end"))
        return [token for token in (start, *placeholders, end, int(self.text(1))) if token is not None]

    def _among_text(self, runs: Sequence[list[int]]) -> Tensor:
        media = torch.tensor([token for run in runs for token in run], dtype=torch.int64)
        return torch.cat([self.text(5), media, self.text(2 * self.unit)])

    def text(self, length: int) -> Tensor:
        configs = self.model.config, self.model.config.get_text_config()
        special = [v for c in configs for k, v in vars(c).items() if re.search(r"_id$|token_index$", k)]
        tokens = torch.tensor([t for t in range(3, min(configs[1].vocab_size, 100)) if t not in special])
        return tokens[torch.randint(len(tokens), (length,), generator=self.generator)]

    def rows(self, samples: Sequence[Tensor], left: Sequence[int] = (), style: _Style | None = None) -> Batch:
        pad = getattr(self.model.config.get_text_config(), "pad_token_id", None)
        ids = pad_sequence(list(samples), batch_first=True, padding_value=-1)
        for row in left:
            ids[row] = ids[row].roll(ids.shape[1] - len(samples[row]))
        real = ids >= 0
        after_padding = torch.nn.functional.pad(~real[:, :-1], (1, 0))
        labels = ids.masked_fill(~real | after_padding | (self._token_types(ids, style) > 0), IGNORED)
        ids = ids.masked_fill(~real, pad if isinstance(pad, int) and pad > 0 else 0)
        types = {name: self._token_types(ids, style) for name in TOKEN_TYPES if accepts(self.model, name)}
        return {"input_ids": ids, "attention_mask": real.long(), "labels": labels} | types

    def packed(
        self, name: str, samples: Sequence[Tensor], pixels: Mapping[str, Any] | None = None, style: _Style | None = None
    ) -> Case:
        batch = self.rows([torch.cat(list(samples))], style=style)
        del batch["attention_mask"]
        batch["position_ids"] = torch.cat([torch.arange(len(sample)) for sample in samples])[None]
        return Case(name, batch | dict(pixels or {}), self.rows(samples, style=style) | dict(pixels or {}))

    def _token_types(self, ids: Tensor, style: _Style | None) -> Tensor:
        """1 for an image's placeholders, and 2 for a video's, if the model's positions tell the two apart."""
        types = (ids == token_of(self.model.config, "image")).long() * (ids >= 0)
        if style and style.modality == "video":
            types[ids == style.token] = 2 if hasattr(self.model.base_model, "compute_3d_position_ids") else 1
        return types


def _first(modality: str) -> list[list[Noise]]:
    return [MEDIA[modality][0][0][:1]]
