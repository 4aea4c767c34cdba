"""The settings of the data pipeline: a recipe's `data:` keys, and the flags of the same names."""

import argparse
import dataclasses
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from sp_train.data.errors import DataError


def _option(default: Any, kind: type, summary: str, **flag: Any) -> Any:
    return field(default=default, metadata={"kind": kind, "help": summary, **flag})


@dataclass(frozen=True)
class DataOptions:
    media_root: str | None = _option(
        None, str, "the folder that media paths start from (default: the data file's)", metavar="DIR"
    )
    max_length: int | None = _option(None, int, "the most tokens in one sample (default: no limit)", metavar="TOKENS")
    too_long: str = _option("drop", str, "what to do with a longer sample (default: drop)", choices=("drop", "cut"))
    pack: int | None = _option(None, int, "pack samples into rows of at most this many tokens", metavar="TOKENS")
    fps: float = _option(1.0, float, "frames taken from each second of a video (default: 1)")
    max_frames: int = _option(64, int, "the most frames taken from one video (default: 64)", metavar="N")
    max_pixels: int | None = _option(None, int, "shrink each image and frame to this many pixels", metavar="N")
    image_kwargs: Mapping[str, Any] | None = _option(
        None, dict, """settings of the image processor, such as '{"do_image_splitting": false}'""", metavar="JSON"
    )
    video_kwargs: Mapping[str, Any] | None = _option(None, dict, "settings of the video processor", metavar="JSON")
    allow_remote: bool = _option(False, bool, "fetch media named by http(s) URLs")
    skip_bad_rows: bool = _option(False, bool, "skip and count bad rows, and do not stop at them")
    streaming: bool = _option(False, bool, "read rows in file order as they are needed, with no check of the whole set")
    split: str | None = _option(None, str, "the split of a `datasets` folder or name (default: train)")
    subset: str | None = _option(None, str, "the configuration of a `datasets` folder or name, where it has several")

    def __post_init__(self) -> None:
        for option in dataclasses.fields(self):
            value, kind = getattr(self, option.name), option.metadata["kind"]
            if value is None and option.default is None:
                continue
            if choices := option.metadata.get("choices"):
                valid, wanted = value in choices, " or ".join(choices)
            elif kind is int:
                valid, wanted = type(value) is int and value > 0, "a whole number above 0"
            elif kind is float:
                valid, wanted = type(value) in (int, float) and 0 < value < math.inf, "a number above 0"
            else:
                valid, wanted = type(value) is kind, {bool: "true or false", str: "a string", dict: "a mapping"}[kind]
            if not valid:
                raise DataError(f"{option.name}={value!r} is not valid. Set {_flag(option.name)} to {wanted}.")

    @property
    def length_limit(self) -> int | None:
        """The most tokens in one sample: it also has to fit a packed row."""
        return min(filter(None, (self.max_length, self.pack)), default=None)


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds one flag per option. A flag that is not given stays out of the namespace, so a recipe's value survives."""
    group = parser.add_argument_group("data")
    for option in dataclasses.fields(DataOptions):
        flag = dict(option.metadata)
        kind = flag.pop("kind")
        if kind is bool:
            flag["action"] = argparse.BooleanOptionalAction
        else:
            flag["type"] = json.loads if kind is dict else kind
        group.add_argument(_flag(option.name), default=argparse.SUPPRESS, **flag)


def data_options(args: argparse.Namespace, base: DataOptions | None = None) -> DataOptions:
    """`base`, overridden by the flags that were given."""
    given = {
        option.name: getattr(args, option.name) for option in dataclasses.fields(DataOptions) if option.name in args
    }
    return dataclasses.replace(base or DataOptions(), **given)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
