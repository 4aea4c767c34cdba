"""Calls the model's own tower and projector on some of a batch's pieces."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from sp_train.batch.media import RENAMED, Outline, Piece, holds_pixels
from sp_train.comm.groups import Group
from sp_train.compat.towers import use_varlen_attention
from sp_train.errors import SequenceParallelError
from sp_train.models.media.attention import PATCH_SPLIT, PatchSplit, attention_options, tower_attention
from sp_train.models.media.layout import ADVICE, Detail, Frozen, Inputs, MediaLayout
from sp_train.models.media.lockstep import tower_parts
from sp_train.models.sharding import sharding_of

LARGE_PICTURE = 2048  # patches: half a megapixel in Qwen3-VL


class Tower(Protocol):
    """One way of calling the model's tower and projector."""

    @property
    def pixel_keys(self) -> dict[str, tuple[str, ...]]:
        """For each of its modalities, the batch's large tensors. The first holds the pixels."""

    @property
    def mixes_outlines(self) -> bool:
        """Whether one call takes pieces of unequal sizes."""

    def pieces(self, backbone: Any, inputs: Inputs) -> list[Piece]:
        """The batch's pieces, each modality's in the order of its placeholder tokens. They are views of its pixels."""

    def lengths(self, backbone: Any, outlines: Sequence[Outline], tokens: int) -> list[int] | None:
        """How many features each of a modality's pieces will give, `tokens` in all. None if only the tower can tell."""

    def encode(self, backbone: Any, pieces: Sequence[Piece], inputs: Inputs) -> Sequence[Tensor]:
        """`[features, levels, hidden]` for each piece, whose pixels are on the device by now."""


def levels_of(outputs: Any) -> Sequence[Tensor]:
    """A tower's outputs as `[features, levels, hidden]` for each entry. Levels past the first are DeepStack's."""
    if isinstance(outputs, Tensor):
        return [outputs.flatten(0, -2)[:, None]]
    pooled = outputs.last_hidden_state if outputs.pooler_output is None else outputs.pooler_output
    if (real := getattr(outputs, "attention_mask", None)) is not None:  # of padded audio clips
        pooled = [clip[mask] for clip, mask in zip(pooled, real, strict=True)]
    levels = [pooled, *(getattr(outputs, "deepstack_features", None) or ())]
    if isinstance(pooled, Tensor) and pooled.ndim == 2:
        levels = [[level] for level in levels]
    rows = [[features.flatten(0, -2) for features in level] for level in levels]
    return [parts[0][:, None] if len(parts) == 1 else torch.stack(parts, 1) for parts in zip(*rows, strict=True)]


@dataclass(frozen=True)
class VisionTower:
    """Any tower whose inputs a `MediaLayout` describes."""

    layouts: tuple[MediaLayout, ...]  # if there are two, their axes correspond, and one call takes the pieces of both
    call: str = "image"  # which of the model's `get_..._features` it calls
    options: tuple[str, ...] = ()  # the arguments that the model passes on to its tower without naming them
    casts: bool = False  # whether the pixels need the tower's dtype
    varlen: bool = False  # whether its layers can hand all their frames and windows to one call of our attention
    splits_pictures: bool = False  # whether the ranks can share one picture's patches: see attention.py
    irregular: bool = False  # whether the modules that it calls depend on the number and the kind of its pieces
    mixes_outlines: ClassVar[bool] = True

    @property
    def pixel_keys(self) -> dict[str, tuple[str, ...]]:
        return {one.modality: tuple(axis.key for axis in one.axes if holds_pixels(axis.key)) for one in self.layouts}

    def pieces(self, backbone: Any, inputs: Inputs) -> list[Piece]:
        pieces = []
        for layout in self.layouts:
            pieces += layout.cut(inputs)
            _check_grids(backbone, inputs, f"{layout.modality}_grid_thw")
        return pieces

    def lengths(self, backbone: Any, outlines: Sequence[Outline], tokens: int) -> list[int] | None:
        return self._layout(outlines[0].modality).lengths(outlines, tokens)

    def encode(
        self, backbone: Any, pieces: Sequence[Piece], inputs: Inputs, among: Group | None = None
    ) -> Sequence[Tensor]:
        """With `among`, all ranks of that group are handed the same piece, and share its patches."""
        layout = self._layout(self.call)
        renamed = [self._renamed(piece, layout) for piece in pieces]
        (pixels, *values), counts = layout.join(renamed, merges=not self.irregular)
        arguments = {axis.key: value for axis, value in zip(layout.axes[1:], values, strict=True) if value is not None}
        options = _options(backbone, self.call, inputs, self.options, [axis.key for axis in layout.axes])
        if self.varlen:
            use_varlen_attention(tower_parts(backbone, audio=False), tower_attention)
            options |= attention_options(backbone) | _longest_segments(pieces, layout)
        if split := among and PatchSplit(among, len(pixels), _keeps_attention(backbone)):
            options[PATCH_SPLIT] = split
        if self.casts:
            pixels = in_tower_dtype(backbone, pixels)
            arguments = {key: in_tower_dtype(backbone, value) for key, value in arguments.items()}

        entries = levels_of(getattr(backbone, f"get_{self.call}_features")(pixels, **arguments, **options))
        if split:
            split.end()
        if len(entries) == len(counts):
            features = [part for entry, count in zip(entries, counts, strict=True) for part in entry.chunk(count)]
        else:
            features = list(torch.cat(list(entries)).chunk(len(pieces)))
        return [rows[: len(rows) - piece.detail.dropped] for rows, piece in zip(features, pieces, strict=True)]

    def shrunken(self, backbone: Any, dummy: Outline) -> Outline:
        """A dummy is not shared among the ranks, so one like a large picture might not fit."""
        if not self.splits_pictures or dummy.shape[0] < LARGE_PICTURE or not (merge := _merge_size(backbone)):
            return dummy
        table, *others = dummy.detail.tables
        grid = table.thawed()
        grid[:, -2:] = 4 * merge
        tables = Frozen.of(table.key, grid, table.is_list), *others
        return dummy._replace(shape=(int(grid.prod()), *dummy.shape[1:]), detail=Detail(tables))

    def _layout(self, modality: str) -> MediaLayout:
        return next((layout for layout in self.layouts if layout.modality == modality), self.layouts[0])

    def _renamed(self, piece: Piece, layout: MediaLayout) -> Piece:
        if (own := self._layout(piece.modality)) is layout:
            return piece
        keys = {axis.key: other.key for axis, other in zip(own.axes, layout.axes, strict=True)}
        tables = tuple(table._replace(key=keys[table.key]) for table in piece.detail.tables)
        return replace(piece, detail=piece.detail._replace(tables=tables))


@dataclass(frozen=True)
class WholeBatch:
    """All of a modality is one piece, so every rank calls the tower exactly as the plain model would."""

    modality: str
    keys: tuple[str, ...]  # of the batch's large tensors
    call: str
    options: tuple[str, ...] = ()
    casts: bool = False
    mixes_outlines: ClassVar[bool] = True

    @property
    def pixel_keys(self) -> dict[str, tuple[str, ...]]:
        return {self.modality: self.keys}

    def pieces(self, backbone: Any, inputs: Inputs) -> list[Piece]:
        if inputs.get(self.keys[0]) is None:
            return []
        names = (*feature_parameters(type(backbone), self.call)[1:], *self.options)
        given = {name: inputs[name] for name in names if isinstance(inputs.get(name), Tensor | list)}
        beside = {key: value for key, value in given.items() if key in self.keys[1:]}
        small = {key: value for key, value in given.items() if key not in self.keys}
        tables = (Frozen.of(key, torch.as_tensor(x).cpu(), isinstance(x, list)) for key, x in small.items())
        return [Piece(self.modality, inputs[self.keys[0]], Detail(tuple(tables)), beside)]

    def lengths(self, backbone: Any, outlines: Sequence[Outline], tokens: int) -> None:
        return None

    def encode(self, backbone: Any, pieces: Sequence[Piece], inputs: Inputs) -> Sequence[Tensor]:
        return [torch.cat(list(levels_of(self.outputs(backbone, pieces[0], inputs))))]

    def outputs(self, backbone: Any, piece: Piece, inputs: Inputs) -> Any:
        piece = piece.map(lambda tensor: in_tower_dtype(backbone, tensor)) if self.casts else piece
        arguments: dict[str, Any] = dict(piece.beside)
        for table in piece.detail.tables:
            arguments[table.key] = table.thawed().tolist() if table.is_list else table.thawed().to(piece.pixels.device)
        options = _options(backbone, self.call, inputs, self.options, [*self.keys, *arguments])
        return getattr(backbone, f"get_{self.call}_features")(piece.pixels, **arguments, **options)


class AnyResolutionImages:
    """LLaVA-OneVision's images. It tiles only an image that is alone in its sample, which no `MediaLayout` can say."""

    pixel_keys: ClassVar[dict[str, tuple[str, ...]]] = {"image": ("pixel_values",)}
    mixes_outlines: ClassVar[bool] = True

    def pieces(self, backbone: Any, inputs: Inputs) -> list[Piece]:
        from transformers.models.llava_onevision.modeling_llava_onevision import image_size_to_num_patches

        pixels, sizes, config = inputs.get("pixel_values"), inputs.get("image_sizes"), backbone.config
        if pixels is None:
            return []
        if not isinstance(pixels, Tensor) or pixels.ndim not in (4, 5):
            raise SequenceParallelError(
                "pixel_values must be a tensor of 4 or 5 dimensions, as the processor makes it."
            )
        sizes = [] if sizes is None else [tuple(size) for size in torch.as_tensor(sizes).tolist()]
        per_sample = inputs.get("batch_num_images")
        per_sample = [1] * len(sizes) if per_sample is None else torch.as_tensor(per_sample).tolist()
        if not sizes or len(sizes) != sum(per_sample):
            raise SequenceParallelError("image_sizes must hold a height and a width for each image of pixel_values.")
        untiled = pixels.ndim == 5 and pixels.shape[1] == 1  # as our reader hands over one of a sample's several images
        alone = [count == 1 and not untiled for count in per_sample for _ in range(count)]
        counts = [
            image_size_to_num_patches(size, config.image_grid_pinpoints, config.vision_config.image_size) if cut else 1
            for size, cut in zip(sizes, alone, strict=True)
        ]
        if pixels.ndim == 5:  # each image's tiles are padded to the most that any has
            images = [tiles[:count] for tiles, count in zip(pixels, counts, strict=False)]
        else:
            images = [pixels[stop - count : stop] for stop, count in zip(accumulate(counts), counts, strict=True)]
        if list(map(len, images)) != counts:
            raise SequenceParallelError(f"pixel_values has shape {tuple(pixels.shape)}, but needs {counts} tiles.")
        return [Piece("image", tiles, size) for tiles, size in zip(images, sizes, strict=True)]

    def lengths(self, backbone: Any, outlines: Sequence[Outline], tokens: int) -> list[int] | None:
        return [tokens // len(outlines)] * len(outlines) if len(set(outlines)) == 1 else None

    def encode(self, backbone: Any, pieces: Sequence[Piece], inputs: Inputs) -> Sequence[Tensor]:
        # The model tells tiled images from the others by their samples, so the others go last, as one sample.
        order = sorted(range(len(pieces)), key=lambda index: len(pieces[index].pixels) == 1)
        tiled = sum(len(piece.pixels) > 1 for piece in pieces)
        outputs = backbone.get_image_features(
            torch.cat([pieces[index].pixels for index in order]),
            torch.tensor([pieces[index].detail for index in order]),
            batch_num_images=[1] * tiled + [max(2, len(pieces) - tiled)],
            **_options(backbone, "image", inputs, (), ["image_sizes", "batch_num_images"]),
        )
        features = dict(zip(order, levels_of(outputs), strict=True))
        return [features[index] for index in range(len(pieces))]


def feature_parameters(kind: type, call: str) -> tuple[str, ...]:
    """Of `get_..._features`, from the pixels on. An override may hide the names of its base behind `**kwargs`."""
    names: dict[str, None] = {}
    for base in reversed(kind.__mro__):
        if function := vars(base).get(f"get_{call}_features"):
            parameters = list(inspect.signature(function).parameters.values())[1:]
            names |= dict.fromkeys(one.name for one in parameters if one.kind is one.POSITIONAL_OR_KEYWORD)
    return tuple(name for name in names if name not in RENAMED)


def _options(backbone: Any, call: str, inputs: Inputs, unnamed: Sequence[str], taken: Sequence[str]) -> dict[str, Any]:
    """What the model's forward would pass on beside the tensors that are `taken`: its arguments, or else its config."""
    options = {"return_dict": True}
    for name in (*feature_parameters(type(backbone), call)[1:], *unnamed):
        value = inputs.get(name)
        if value is None and name.startswith("vision_feature"):
            value = getattr(backbone.config, name, None)
        if name not in taken and value is not None and not holds_pixels(name):
            options[name] = value
    return options


def in_tower_dtype(backbone: Any, value: Any, audio: bool | None = None) -> Any:
    if not isinstance(value, Tensor) or not value.is_floating_point():
        return value
    weights = (x for part in tower_parts(backbone, audio) for x in part.parameters() if x.is_floating_point())
    return value.to(next(weights, value).dtype)


def _keeps_attention(backbone: Any) -> bool:
    sharding = sharding_of(backbone)
    return sharding is not None and sharding.settings.keep_attention is True


def _longest_segments(pieces: Sequence[Piece], layout: MediaLayout) -> dict[str, int]:
    """Unless they are told a longest segment, the layers each wait for the device to find it."""
    longest = max(piece.pixels.shape[layout.axes[0].dim] for piece in pieces)
    return dict.fromkeys(("max_seqlen", "max_window_seqlen"), longest) if layout.axes[0].table else {}


def _merge_size(backbone: Any) -> int | None:
    config = getattr(backbone.config, "vision_config", None)
    merge = getattr(config, "merge_size", None) or getattr(config, "spatial_merge_size", None)
    return merge if isinstance(merge, int) else None


def _check_grids(backbone: Any, inputs: Inputs, key: str) -> None:
    """On all ranks. Otherwise the one that is handed a bad grid would fail, and the others wait for it."""
    if (merge := _merge_size(backbone)) and inputs.get(key) is not None and (inputs[key].cpu()[:, 1:] % merge).any():
        raise SequenceParallelError(f"The heights and widths in {key} must be multiples of {merge}. {ADVICE}")
