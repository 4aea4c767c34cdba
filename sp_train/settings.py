"""The `"sp_train"` section of a DeepSpeed JSON, and the keywords of `enable`."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any

from pydantic import GetPydanticSchema, NonNegativeInt, PositiveFloat, PositiveInt

from sp_train.comm.device import device_type
from sp_train.errors import SequenceParallelError, nearest, suggest
from sp_train.kernels import KERNEL_NAMES
from sp_train.kernels.fused import set_compile
from sp_train.validation import check_fields, refuse_unknown

SECTION = "sp_train"
Config = str | os.PathLike | Mapping[str, Any]
_NOT_LAYERS = {"custom_error_type": "layers", "custom_error_message": "Input should be true, false or a layer count"}
Layers = Annotated[bool | NonNegativeInt, GetPydanticSchema(lambda kind, handler: handler(kind) | _NOT_LAYERS)]


@dataclass(frozen=True)
class Settings:
    """docs/settings.md explains each of these. `None` leaves the choice to the planner."""

    size: PositiveInt | None = None  # by default, the whole job
    head_degree: PositiveInt | None = None
    sequence_degree: PositiveInt | None = None
    head_chunks: PositiveInt | None = None
    kernel: str = "auto"
    compile: bool | None = None  # by default, on CUDA alone
    deterministic: bool = False
    keep_logits: bool = False
    share_prefixes: bool = True
    keep_attention: Layers = True
    keep_activations: NonNegativeInt = 0
    tiled_layers: bool | None = None
    tiled_mlp: bool | None = None
    tile_tokens: PositiveInt | None = None
    offload_activations: Layers = False
    prefill_chunk: PositiveInt | None = None
    decode_by_rows: bool = True
    timeout: PositiveFloat = 1800.0

    def __post_init__(self) -> None:
        check_fields(self)
        if self.kernel not in ("auto", *KERNEL_NAMES):
            raise SequenceParallelError(f"kernel={self.kernel!r} is unknown.{suggest(self.kernel, KERNEL_NAMES)}")

    def group_size(self, world: int, source: str) -> int:
        """Checks the size and the degrees against the job. `source` says where the user would change them."""
        both = self.head_degree and self.sequence_degree and self.head_degree * self.sequence_degree
        size = self.size or both or world
        if world % size:
            raise SequenceParallelError(
                f"size={size} does not divide the {world} ranks of this job. Set size {source} to {_divisors(world)}."
            )
        for name, degree in (("head_degree", self.head_degree), ("sequence_degree", self.sequence_degree)):
            if degree and size % degree:
                raise SequenceParallelError(
                    f"{name}={degree} does not divide size={size}. Set {name} {source} to {_divisors(size)}."
                )
        if both and both != size:
            raise SequenceParallelError(
                f"head_degree={self.head_degree} times sequence_degree={self.sequence_degree} is not size={size}. "
                f"Leave out one of the three {source}."
            )
        return size

    def compiles(self, device_type: str) -> bool:
        return device_type == "cuda" if self.compile is None else self.compile

    def head_degree_for(self, size: int) -> int | None:
        return size // self.sequence_degree if self.sequence_degree else self.head_degree


def read_config(config: Config | None) -> dict[str, Any]:
    """A DeepSpeed configuration, from a JSON file in any Unicode encoding or from a mapping."""
    if config is None or isinstance(config, Mapping):
        return dict(config or {})
    if not isinstance(config, str | os.PathLike):
        raise SequenceParallelError(f"config={config!r} must be a DeepSpeed JSON path or a dict. Did you mean size=?")

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        keys = [key for key, _ in pairs]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise ValueError(f"the key {repeated[0]!r} appears twice")
        return dict(pairs)

    try:
        content = json.loads(Path(config).read_bytes(), object_pairs_hook=without_repeats)
    except (OSError, ValueError) as error:
        raise SequenceParallelError(f"Cannot read the DeepSpeed JSON {config}: {error}") from error
    if not isinstance(content, dict):
        raise SequenceParallelError(f'{config} must hold one JSON object, as in {{"{SECTION}": {{"size": 2}}}}.')
    return content


def parse_settings(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> Settings:
    if SECTION not in config and (near := [key for key in config if nearest(str(key), [SECTION], cutoff=0.8)]):
        raise SequenceParallelError(f"The DeepSpeed configuration has a section {near[0]!r}. Did you mean {SECTION!r}?")
    section = config.get(SECTION, {})
    if not isinstance(section, Mapping):
        raise SequenceParallelError(f'"{SECTION}" must be a section, as in {{"size": 2}}, and not {section!r}.')
    names = [field.name for field in fields(Settings)]
    if stray := [key for key in config if key in names]:
        raise SequenceParallelError(f'Move {stray[0]!r} into the section: {{"{SECTION}": {{"{stray[0]}": ...}}}}.')
    values = {**section, **overrides}
    refuse_unknown(values, names, "the settings of sp_train")
    return Settings(**values)


def _divisors(number: int) -> str:
    *first, last = (str(divisor) for divisor in range(1, number + 1) if number % divisor == 0)
    return f"{', '.join(first)} or {last}" if first else last


_current = Settings()


def set_current_settings(settings: Settings) -> None:
    global _current
    _current = settings
    set_compile(settings.compiles(device_type()), timed=not settings.deterministic)


def current_settings() -> Settings:
    """What `sp_train.enable` was given, and the defaults while it is off."""
    return _current
