"""The settings of the data pipeline: a recipe's `data:` keys, and the flags of the same names."""

# ruff: noqa: RUF009  (`_option` gives a field, not a shared default)

import argparse
import dataclasses
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, get_args

from pydantic import Field, PositiveInt

from sp_train.data.errors import DataError
from sp_train.validation import check_fields

PositiveNumber = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Token = Annotated[str, Field(pattern=r"\S")]
TooLong = Literal["drop", "cut", "split"]

# In --prompt-template: {column}, {column?} for one that may be empty, or {{text}} for text in braces.
PLACEHOLDER = re.compile(r"\{\{[^{}]*\}\}|\{(?P<key>\w[\w .-]*)(?P<optional>\?)?\}")

# How argparse reads each kind of value.
_SWITCH = {"action": argparse.BooleanOptionalAction}
_COUNT = {"type": int, "metavar": "N"}
_LENGTH = {"type": int, "metavar": "TOKENS"}
_JSON = {"type": json.loads, "metavar": "JSON"}
_NUMBERS = {"type": float, "nargs": "+", "action": "extend", "metavar": "X"}
_TOKENS = {"nargs": "+", "action": "extend", "metavar": "TOKEN"}
_KEYS = {"nargs": "+", "action": "extend", "metavar": "KEY"}
_LINES = {"type": lambda text: text.replace("\\n", "\n"), "metavar": "TEXT"}  # a shell leaves \n as it is typed


def _option(default: Any, summary: str, **flag: Any) -> Any:
    return field(default=default, metadata={"help": summary, **flag})


@dataclass(frozen=True)
class DataOptions:
    media_root: str | None = _option(None, "where media paths start (default: the data file's folder)", metavar="DIR")
    max_length: PositiveInt | None = _option(None, "the most tokens in one sample (default: no limit)", **_LENGTH)
    too_long: TooLong = _option("drop", "what to do with a longer sample (default: drop)", choices=get_args(TooLong))
    pack: PositiveInt | None = _option(None, "pack samples into rows of at most this many tokens", **_LENGTH)
    fps: PositiveNumber = _option(1.0, "frames taken from each second of a video (default: 1)", type=float)
    max_frames: PositiveInt = _option(64, "the most frames taken from one video (default: 64)", **_COUNT)
    max_pixels: PositiveInt | None = _option(None, "shrink each image and frame to this many pixels", **_COUNT)
    use_audio_in_video: bool = _option(False, "read each video's sound track too", **_SWITCH)
    image_kwargs: Mapping[str, Any] | None = _option(
        None, """settings of the image processor, such as '{"do_image_splitting": false}'""", **_JSON
    )
    video_kwargs: Mapping[str, Any] | None = _option(None, "settings of the video processor", **_JSON)
    allow_remote: bool = _option(False, "fetch media named by http(s) URLs", **_SWITCH)
    skip_bad_rows: bool = _option(False, "skip and count bad rows, and do not stop at them", **_SWITCH)
    streaming: bool = _option(False, "read rows as they are needed, with no check of the whole set", **_SWITCH)
    split: str | None = _option(None, "the split of a `datasets` folder or name (default: train)")
    subset: str | None = _option(None, "the configuration of a `datasets` folder or name, where it has several")
    source_weights: list[PositiveNumber] | None = _option(None, "each source's share of the samples", **_NUMBERS)
    repeats: list[PositiveNumber] | None = _option(None, "how often an epoch takes each source", **_NUMBERS)
    shuffle_buffer: PositiveInt | None = _option(None, "shuffle a stream, holding this many samples", **_COUNT)
    chat_template: str | None = _option(None, "a Jinja file, or a model whose chat template to use", metavar="SOURCE")
    chat_template_kwargs: Mapping[str, Any] | None = _option(
        None, """arguments of the chat template, such as '{"enable_thinking": false}'""", **_JSON
    )
    allowed_special_tokens: list[Token] | None = _option(None, "special tokens that the text may use", **_TOKENS)
    new_tokens: list[Token] | None = _option(None, "tokens to add to the tokenizer, and to train", **_TOKENS)
    branch_turns: bool = _option(False, "learn the reasoning of earlier turns, where the template drops it", **_SWITCH)
    group_by_prefix: PositiveInt | None = _option(
        None, "put up to this many samples with the same video or document into one row", **_COUNT
    )
    prompt_template: str | None = _option(None, r"a prompt made of columns, as '{context}\n\n{question}'", **_LINES)
    ignore_keys: list[Token] | None = _option(None, "keys of rows and turns to treat as absent", **_KEYS)
    preference: bool = False  # rows are chosen and rejected answers; each command sets it from its own --dpo

    def __post_init__(self) -> None:
        check_fields(self, error=DataError)
        if self.source_weights and self.repeats:
            raise DataError("--source-weights and --repeats both say how much of a source to take. Keep one.")
        if self.prompt_template and not self.prompt_columns:
            raise DataError("--prompt-template names no column. Write each in single braces, as in '{question}'.")
        if self.too_long == "split" and (self.length_limit or 0) < 2:
            raise DataError("--too-long split needs the length of a window. Set --max-length or --pack.")
        if self.preference and (self.joins_samples or self.too_long == "split"):
            raise DataError(
                "--dpo compares whole rows, so it goes with none of --pack, --group-by-prefix, --branch-turns and "
                "--too-long split. A pair's prompt is computed once without them."
            )

    @property
    def length_limit(self) -> int | None:
        """The most tokens in one sample: it also has to fit a packed row."""
        return min(filter(None, (self.max_length, self.pack)), default=None)

    @property
    def row_limit(self) -> int | None:
        """The most tokens in a row of a batch, where several samples share one."""
        return self.pack or self.max_length

    @property
    def prompt_columns(self) -> list[str]:
        return [match["key"].lower() for match in PLACEHOLDER.finditer(self.prompt_template or "") if match["key"]]

    @property
    def joins_samples(self) -> bool:
        """Whether a row of a batch may hold several samples, which `position_ids` then keep apart."""
        return bool(self.pack or self.group_by_prefix or self.branch_turns)

    def for_evaluation(self) -> "DataOptions":
        """These options for held-out data, whose samples are each taken once and in order."""
        return dataclasses.replace(self, source_weights=None, repeats=None, shuffle_buffer=None)


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds one flag per option. A flag that is not given stays out of the namespace, so a recipe's value survives."""
    group = parser.add_argument_group("data")
    for option in dataclasses.fields(DataOptions):
        if option.metadata:
            group.add_argument("--" + option.name.replace("_", "-"), default=argparse.SUPPRESS, **option.metadata)


def data_options(args: argparse.Namespace, base: DataOptions | None = None) -> DataOptions:
    """`base`, overridden by the flags that were given."""
    given = {
        option.name: getattr(args, option.name) for option in dataclasses.fields(DataOptions) if option.name in args
    }
    return dataclasses.replace(base or DataOptions(), **given)
