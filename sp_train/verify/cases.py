"""Batches that tell a sharded model from the plain one, if anything does."""

import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from sp_train.batch.prefixes import SHORTEST_BRANCH
from sp_train.batch.unpadded import IGNORED
from sp_train.models.sharding import accepts
from sp_train.verify.images import count_features, image_forms

Batch = dict[str, Any]
TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")
BRANCHING = "rows that begin alike"


@dataclass(frozen=True)
class Case:
    name: str
    batch: Batch
    plain: Batch  # what the plain model runs in its place: where the batch is packed, a row for each document
    checkpointed: bool = False

    @property
    def packed(self) -> bool:
        return self.plain is not self.batch

    @property
    def has_image(self) -> bool:
        return "pixel_values" in self.batch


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

    def image_cases(self) -> list[Case]:
        """None, unless the plain model takes an image in a form that can be found."""
        if self._image_token < 0 or not accepts(self.model, "pixel_values"):
            return []
        for pixels in image_forms(self.model, self.generator):
            try:
                with torch.no_grad():
                    sample = self._around(count_features(self.model, pixels))
                    if not self._looks_at(pixels, self.rows([sample])):
                        continue
            except Exception:  # not this model's form
                continue
            samples = [self.text(self.unit + 3), sample]
            padded = self.rows(samples) | pixels
            return [Case("image", padded, padded), self.packed("packed with an image", samples, pixels)]
        return []

    def _looks_at(self, pixels: Batch, row: Batch) -> bool:
        other = pixels | {"pixel_values": pixels["pixel_values"] * -3}
        first, second = (self.model(**row | one, use_cache=False)[0] for one in (pixels, other))
        return not torch.equal(first, second)

    def text(self, length: int) -> Tensor:
        configs = self.model.config, self.model.config.get_text_config()
        special = [v for c in configs for k, v in vars(c).items() if re.search(r"_id$|token_index$", k)]
        tokens = torch.tensor([t for t in range(3, min(configs[1].vocab_size, 100)) if t not in special])
        return tokens[torch.randint(len(tokens), (length,), generator=self.generator)]

    def rows(self, samples: Sequence[Tensor], left: Sequence[int] = ()) -> Batch:
        pad = getattr(self.model.config.get_text_config(), "pad_token_id", None)
        ids = pad_sequence(list(samples), batch_first=True, padding_value=-1)
        for row in left:
            ids[row] = ids[row].roll(ids.shape[1] - len(samples[row]))
        real = ids >= 0
        after_padding = torch.nn.functional.pad(~real[:, :-1], (1, 0))
        labels = ids.masked_fill(~real | after_padding | (ids == self._image_token), IGNORED)
        ids = ids.masked_fill(~real, pad if isinstance(pad, int) and pad > 0 else 0)
        return {"input_ids": ids, "attention_mask": real.long(), "labels": labels} | self._token_types(ids)

    def packed(self, name: str, samples: Sequence[Tensor], pixels: Mapping[str, Any] | None = None) -> Case:
        batch = self.rows([torch.cat(list(samples))])
        del batch["attention_mask"]
        batch["position_ids"] = torch.cat([torch.arange(len(sample)) for sample in samples])[None]
        return Case(name, batch | dict(pixels or {}), self.rows(samples) | dict(pixels or {}))

    @property
    def _image_token(self) -> int:
        names = ("image_token_id", "image_token_index")
        return next((token for name in names if isinstance(token := getattr(self.model.config, name, None), int)), -1)

    def _token_types(self, ids: Tensor) -> Batch:
        taken = inspect.signature(type(self.model).forward).parameters
        return {name: (ids == self._image_token).long() for name in TOKEN_TYPES if name in taken}

    def _around(self, count: int) -> Tensor:
        """Text, an image's placeholders, and text again."""
        kind = "vision" if hasattr(self.model.config, "vision_start_token_id") else "image"
        start, end = (getattr(self.model.config, f"{kind}_{edge}_token_id", None) for edge in ("start", "end"))
        image = [token for token in (start, *[self._image_token] * count, end) if token is not None]
        return torch.cat([self.text(5), torch.tensor(image), self.text(2 * self.unit)])
