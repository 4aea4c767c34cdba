"""Data sets for the stock Trainer."""

from dataclasses import dataclass
from typing import Any

from sp_train.finetune.data.options import DataOptions


@dataclass(frozen=True)
class PreparedData:
    dataset: Any
    collator: Any
    summary: Any


def load_processor(model: str, *, trust_remote_code: bool = False) -> Any:
    raise NotImplementedError


def prepare_data(source: Any, processor: Any, options: DataOptions) -> PreparedData:
    raise NotImplementedError
